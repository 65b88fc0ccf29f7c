"""What is refused about a command-line agent before anything is built or spent."""

import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from probe_resume.pipeline.agents.command_line.spec import files_in, load_spec
from probe_resume.pipeline.agents.models.settings import ModelSettings, address_of
from probe_resume.pipeline.core.errors import InputError

MAX_FILES_BYTES = 2 * 2**30
_LARGEST_SEARCHED = 2**20  # keys lie in settings and scripts


def check_spec(agent: str) -> None:
    """Refuse an agent that could not work."""
    spec = load_spec(agent)
    if sys.platform != "linux":
        raise InputError("Command-line agents need Linux, since their Python is copied from this machine.")
    for key, command, variable in (("start", spec.start, "task"), ("resume", spec.resume, "feedback")):
        script = f"{spec.setup}\n{command}"
        if not re.search(rf"\$\{{?{variable}(_file)?\b", script):
            raise InputError(f'{agent}: `{key}` must use "${variable}" or "${variable}_file".')
        parsed = subprocess.run(["bash", "-n"], input=script, capture_output=True, encoding="utf-8")
        if parsed.returncode:
            raise InputError(f"{agent}: `{key}`, after `setup`, is not valid bash: {parsed.stderr.strip()}")
    for requirement in (*spec.requirements, *spec.excludes):
        try:
            Requirement(requirement)
        except InvalidRequirement:
            raise InputError(f"{agent}: {requirement!r} is not a requirement such as name==1.0.") from None
    if twice := spec.npm.keys() & spec.files.keys():
        raise InputError(f"{agent}: {min(twice)} is a name under both `npm` and `files`.")
    room = MAX_FILES_BYTES
    for name, source in spec.files.items():
        if not source.exists():
            raise InputError(f"{agent}: files.{name} names {source}, which does not exist.")
        room -= sum(path.stat().st_size for path in files_in(source))
    if room < 0:
        raise InputError(f"{agent}: its files are over {MAX_FILES_BYTES // 2**30} GiB.")


def check_no_secrets(agent: str, private: Mapping[str, Path], models: Iterable[ModelSettings]) -> None:
    """An agent's commands and files go into sandboxes, so they may hold no `private` place and no key."""
    spec = load_spec(agent)
    for source in spec.files.values():
        for name, place in private.items():
            if place.resolve().is_relative_to(source.resolve()):
                raise InputError(
                    f"{name} ({place}) is among the agent's files ({source}), which are copied into "
                    "sandboxes, so the agent would see answers. Keep the agent in a folder of its own."
                )
    addresses = {address_of(model) for model in models}

    def check(name: object, text: str) -> None:
        if any(address.without_key(text) != text for address in addresses):
            raise InputError(
                f"{name} holds the API key, which must stay out of sandboxes. The gateway adds it."
            )

    check(agent, spec.model_dump_json())
    for source in spec.files.values():
        for path in files_in(source):
            if path.stat().st_size <= _LARGEST_SEARCHED:
                check(path, path.read_text(encoding="utf-8", errors="replace"))
