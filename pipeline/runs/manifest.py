"""manifest.json: everything that affects a run's results, and never a key."""

import json
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue

from probe_resume import __version__
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.options import flag
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import FORMAT
from probe_resume.pipeline.runs.migrations.hashes import are_known_to_differ
from probe_resume.pipeline.runs.migrations.records import upgrade_manifest
from probe_resume.pipeline.runs.results import results_file

MANIFEST = "manifest.json"
Command = Literal["run", "review", "grade", "validate"]
_MOST_SHOWN = 8


class RunManifest(Plain):
    format: int = FORMAT
    run_id: str = Field(default_factory=lambda: secrets.token_hex(8))
    command: Command
    version: str = __version__
    grader: str  # a hash of its code
    source: str  # where the tasks were last loaded from
    settings: dict[str, JsonValue]  # the options that affect results, with every default spelled out
    noted: dict[str, JsonValue] = {}  # options that may change between two tries, as last given
    hashes: dict[str, str | None] = {}  # of what an option only names, such as the agent's code
    scripted: bool = False
    endpoints: tuple[str, ...] = ()  # every one that was used
    tasks: dict[str, str]  # hashes, by id
    patches: dict[str, dict[str, str]] = {}  # hashes, by id and model
    networks: dict[str, str] = {}  # hashes of what each task declares, by id; empty with --network none
    # The options that were given, and so replace the tasks' own limits. None: no task has any.
    given_limits: tuple[str, ...] | None = None
    regraded_from: str | None = None  # the id of the run whose claims these are
    changed_tasks: tuple[str, ...] = ()  # the ids of those that were changed for a regrading

    def as_stored(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    def has_grader_of(self, other: "RunManifest") -> bool:
        return (self.version, self.grader) == (other.version, other.grader)

    def differences(self, new: "RunManifest", tasks: Collection[str]) -> list[str]:
        """What `new` changes, of the settings and of these tasks. The grader is not compared."""
        if new.command != self.command:
            return [f"the command was `{self.command}`, and is now `{new.command}`"]
        # An option that only one of them has came with a later release.
        shared = [name for name in self.settings if name in new.settings]
        if "auto" in (self.settings.get("backend"), new.settings.get("backend")):
            shared = [name for name in shared if name != "backend"]
        before, after = (dict(_flat({name: each.settings[name] for name in shared})) for each in (self, new))
        found = [
            f"{name if '.' in name else flag(name)} was {json.dumps(before.get(name))}, "
            f"and is now {json.dumps(after.get(name))}"
            for name in before | after
            if before.get(name) != after.get(name)
        ]
        if self.given_limits is not None and new.given_limits is not None:
            for name in sorted(set(self.given_limits) ^ set(new.given_limits)):
                if before.get(name) != after.get(name):
                    continue  # named above
                if name in self.given_limits:
                    found.append(f"{flag(name)} replaced the tasks' own limits, and is now not given")
                else:
                    found.append(f"{flag(name)} was not given, and now replaces the tasks' own limits")
        for name, content in new.hashes.items():
            if name in self.hashes and are_known_to_differ(self.hashes[name], content):
                found.append(f"the content of the {name} has changed")
        if self.scripted != new.scripted:
            found.append("one has scripted replies and the other has not")
        for name in tasks:
            if name in new.tasks and are_known_to_differ(self.tasks[name], new.tasks[name]):
                found.append(f"the content of task {name!r} has changed")
            if name in self.networks and new.networks.get(name) not in (None, self.networks[name]):
                found.append(f"task {name!r} declares another network")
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
        backend = {"backend": self.settings["backend"]} if new.settings["backend"] == "auto" else {}
        return new.model_copy(
            update={
                "run_id": self.run_id,
                "regraded_from": self.regraded_from,
                "changed_tasks": self.changed_tasks,
                "settings": new.settings | backend,
                "endpoints": tuple(dict.fromkeys(self.endpoints + new.endpoints)),
                "tasks": self.tasks | new.tasks,
                "networks": self.networks | new.networks,
                "patches": patches,
                "given_limits": self.given_limits if new.given_limits is None else new.given_limits,
            }
        )


def is_run_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file() and results_file(path).is_file()


def read_run_manifest(folder: Path) -> RunManifest:
    path = folder / MANIFEST
    try:
        stored = upgrade_manifest(json.loads(path.read_bytes()))
        if stored["format"] != FORMAT:
            raise InputError(
                f"{path} has format {stored['format']!r}, and this version reads formats up to {FORMAT}."
            )
        return RunManifest.model_validate(stored)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Is {folder} a run folder?") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged, or is not the manifest of a run.") from None


def manifest_beside(path: Path) -> RunManifest | None:
    """None for results that are not a run folder's own, or lie beside another program's manifest.json."""
    file = results_file(path)
    try:
        return read_run_manifest(file.parent) if file == results_file(file.parent) else None
    except InputError:
        return None


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
