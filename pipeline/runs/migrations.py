"""Brings what an earlier release stored to today's format. Files are converted as they are read."""

from typing import Any

_MODEL_OPTIONS = {"name": "model", "api": "api", "price": "price", "options": "request"}


def manifest_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 nested the settings by the code that used them. Format 2 has them by their options' names."""
    new = {name: value for name, value in old.items() if name not in ("sandbox", "grading", "solver")}
    repeats = old["grading"]["repeats"]
    settings = old["sandbox"] | old["grading"] | {"no_validate": not repeats, "repeats": repeats or 2}
    settings |= {"network": "none", "allow_host": [], "mirror": []}
    new |= {"format": 2, "settings": settings}
    if solver := old.get("solver"):
        search = dict(solver["search"])
        noted = {name: search["actor_model"][name] for name in ("reply_timeout", "patience")}
        noted["agent"] = search.pop("agent")
        for prefix, model in (("", search.pop("actor_model")), ("critic_", search.pop("critic_model"))):
            settings |= {prefix + option: model[name] for name, option in _MODEL_OPTIONS.items()}
            settings[f"{prefix}effort"] = None
            noted |= {prefix + name: model[name] for name in ("base_url", "key_variable")}
        settings |= search | {name: solver[name] for name in ("time_limit", "max_trial_cost")}
        hashes = {"prompts": solver["prompts"], "agent": solver["agent_content"]}
        if noted["agent"] == "mini-swe-agent":  # the same release of it, but the hash covered our adapter too
            del hashes["agent"]
        new |= {"noted": noted, "hashes": hashes, "scripted": solver["scripted"]}
    return new


def grade_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """A grade does not say its format, so this leaves a newer one as it is."""
    return {"tamper_signs" if name == "meddling" else name: value for name, value in stored.items()}
