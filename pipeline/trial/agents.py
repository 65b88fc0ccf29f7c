"""What is found out about a trial's agents before any of them runs, here or on a worker."""

from collections.abc import Mapping

from probe_resume.pipeline.agents.actors.choose import agent_content
from probe_resume.pipeline.agents.critics.choose import critic_content
from probe_resume.pipeline.agents.models.preflight import preflight
from probe_resume.pipeline.agents.settings import AgentSettings
from probe_resume.pipeline.core.lookup import is_import_path, look_up, source_digest
from probe_resume.pipeline.runs.prompts import prompts_digest
from probe_resume.pipeline.strategies.solve import find_strategy


def check_models(agents: AgentSettings, capped: bool) -> None:
    """Raise InputError, before anything is spent, where a model cannot be called or priced."""
    for settings in agents.models.values():
        preflight(settings, need_price=capped or agents.max_trial_cost is not None)


def agent_hashes(agents: AgentSettings, like: Mapping[str, str | None] = {}) -> dict[str, str | None]:
    """Hashes of the text and code that the settings only name. `like` are stored ones to compare with."""
    strategy = agents.strategy
    return {
        "prompts": prompts_digest(agents.templates),
        "agent": agent_content(agents.agent, like.get("agent")) if agents.agent else None,
        "critic": critic_content(agents.access),
        **{
            f"{agent}'s model client": source_digest(model.api, look_up("model client", model.api))
            for agent, model in agents.models.items()
            if model.api and is_import_path(model.api)
        },
        "strategy": source_digest(strategy, find_strategy(strategy)) if is_import_path(strategy) else None,
    }
