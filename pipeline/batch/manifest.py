"""manifest.json: everything that affects a run's results, and never a key."""

import json
import re
import secrets
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from probe_resume import __version__
from probe_resume.pipeline.batch.job import Grading, Solver
from probe_resume.pipeline.batch.options import flag
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.plain import Plain, digest
from probe_resume.pipeline.core.records import FORMAT
from probe_resume.pipeline.environments.sources import folder_contents, source_key
from probe_resume.pipeline.environments.spec import (
    BuiltEnvironment,
    Environment,
    FolderSource,
    GitSource,
    Source,
)
from probe_resume.pipeline.tasks.loaded import LoadedTask

MANIFEST = "manifest.json"
Command = Literal["run", "grade", "validate"]
# How a model is reached may change between two tries: a cluster's server moves, and keys are replaced.
_ROUTE = ("base_url", "key_variable", "reply_timeout", "patience")
_MOST_SHOWN = 8


class Limits(Plain):
    backend: str
    max_memory_mb: int
    max_disk_mb: int
    max_processes: int
    base_image: str


class RunManifest(Plain):
    format: int = FORMAT
    run_id: str = Field(default_factory=lambda: secrets.token_hex(8))
    command: Command
    version: str = __version__
    grader: str  # a hash of its code
    source: str  # where the tasks were last loaded from
    sandbox: Limits
    grading: Grading
    solver: Solver | None = None
    endpoints: tuple[str, ...] = ()  # every one that was used
    tasks: dict[str, str]  # hashes, by id
    patches: dict[str, dict[str, str]] = {}  # hashes, by id and model

    def settings(self) -> dict[str, Any]:
        """What must be equal for two results to count as one arm's, by dotted name."""
        binding = self.model_dump(
            mode="json", include={"command", "version", "grader", "sandbox", "grading", "solver"}
        )
        if solver := binding["solver"]:
            for model in ("actor_model", "critic_model"):
                for name in _ROUTE:
                    del solver["search"][model][name]
            if solver["agent_content"]:
                del solver["search"]["agent"]
        return dict(_flat(binding))

    def differences(self, new: "RunManifest", begun: Collection[str]) -> list[str]:
        """What `new` changes, of the settings and of the tasks that are `begun`."""
        if new.command != self.command:
            return [f"the command was `{self.command}`, and is now `{new.command}`"]
        before, after = self.settings(), new.settings()
        if "auto" in (self.sandbox.backend, new.sandbox.backend):
            after["sandbox.backend"] = before["sandbox.backend"]
        found = [
            f"{_spoken(name)} was {json.dumps(before.get(name))}, and is now {json.dumps(after.get(name))}"
            for name in before | after
            if before.get(name) != after.get(name)
        ]
        for name in begun:
            if new.tasks.get(name, self.tasks[name]) != self.tasks[name]:
                found.append(f"the content of task {name!r} has changed")
            for model, patch in new.patches.get(name, {}).items():
                if self.patches.get(name, {}).get(model, patch) != patch:
                    found.append(f"the patch of {model!r} for {name!r} has changed")
        more = len(found) - _MOST_SHOWN
        return found if more <= 0 else [*found[:_MOST_SHOWN], f"and {more} more"]

    def continued_by(self, new: "RunManifest") -> "RunManifest":
        patches = {
            name: self.patches.get(name, {}) | new.patches.get(name, {})
            for name in self.patches | new.patches
        }
        return new.model_copy(
            update={
                "run_id": self.run_id,
                "sandbox": self.sandbox if new.sandbox.backend == "auto" else new.sandbox,
                "endpoints": tuple(dict.fromkeys(self.endpoints + new.endpoints)),
                "tasks": self.tasks | new.tasks,
                "patches": patches,
            }
        )


def read_run_manifest(folder: Path) -> RunManifest:
    path = folder / MANIFEST
    try:
        text = path.read_text(encoding="utf-8-sig")
        stated = json.loads(text)["format"]
        if stated != FORMAT:
            raise InputError(f"{path} has format {stated!r}, and this version reads format {FORMAT}.")
        return RunManifest.model_validate_json(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Is {folder} a run folder?") from None
    except (ValidationError, ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged, or is not the manifest of a run.") from None


def task_hashes(tasks: Iterable[LoadedTask], cache_folder: Path) -> dict[str, str]:
    """By content: a task set may move, and its tiers and labels may be assigned anew."""
    contents = cache(lambda origin: _content(origin, cache_folder))
    places = {"build_context": True, "source": {"folder", "withheld", "git"}}
    unplaced: Any = {"tier": True, "repo": True, "labels": True, "environment": places}
    return {
        each.task.instance_id: digest(
            each.task.model_dump(mode="json", exclude=unplaced, exclude_defaults=True),
            contents(_origin(each.task.environment)),
            each.key.model_dump(mode="json", exclude_defaults=True),
        )
        for each in tasks
    }


def _origin(environment: Environment) -> Source | Path | None:
    return environment.source if isinstance(environment, BuiltEnvironment) else environment.build_context


def _content(origin: Source | Path | None, cache_folder: Path) -> str | None:
    """Of what lies on this machine, where it can change under the same name."""
    match origin:
        case Path() if origin.is_dir():
            return digest(folder_contents(origin))
        case FolderSource() if origin.folder.is_dir():
            return source_key(origin, cache_folder)  # only what enters a sandbox
        case GitSource() if origin.git.startswith("/") and not re.fullmatch("[0-9a-f]{7,}", origin.commit):
            name = ("--verify", "--end-of-options", f"{origin.commit}^{{commit}}")
            found = subprocess.run(["git", "-C", origin.git, "rev-parse", *name], capture_output=True)
            return found.stdout.decode()
    return None


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _spoken(name: str) -> str:
    """A manifest's dotted name, as the user knows it."""
    special = {
        "version": "the version of probe-resume",
        "grader": "the hash of the grader",
        "solver.prompts": "the hash of the prompts",
        "solver.agent_content": "the hash of the --agent's commands and files",
        "solver.scripted": "scripted",
        "solver.search.actor_model.name": "--model",
        "solver.search.critic_model.name": "--critic-model",
        "grading.repeats": "--repeats (0 with --no-validate)",
    }
    if name in special:
        return special[name]
    for group in ("sandbox.", "grading.", "solver.", "search.", "actor_model."):
        name = name.removeprefix(group)
    name = name.replace("critic_model.", "critic_").replace("options.", "request.")
    return name if "." in name else f"{name} ({flag(name)})"
