"""What a project says that it needs, read without running any of its code."""

import configparser
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.environments.interpreters import find_interpreter
from probe_resume.pipeline.environments.tools import uv
from probe_resume.pipeline.tasks.authoring.commit import FixCommit

_TEST_GROUPS = ("test", "tests", "testing")
_LISTS = re.compile(r"(?:tests?/|tests?[-_])?requirements(?:[-_/](?:tests?|testing|base))?\.txt")


def declared_requirements(commit: FixCommit) -> list[str]:
    """Those of the project and its tests, from pyproject.toml, setup.cfg and requirements files."""
    try:
        pyproject = tomllib.loads(commit.text("pyproject.toml"))
        setup = configparser.ConfigParser(interpolation=None, strict=False)
        setup.read_string(commit.text("setup.cfg"), "setup.cfg")
    except (tomllib.TOMLDecodeError, configparser.Error) as error:
        raise InputError(f"The commit's pyproject.toml or setup.cfg cannot be read: {error}") from None
    project = pyproject.get("project", {})
    lines = [
        *project.get("dependencies", ()),
        *setup.get("options", "install_requires", fallback="").split("\n"),
    ]
    for group in _TEST_GROUPS:
        lines += project.get("optional-dependencies", {}).get(group, ())
        lines += pyproject.get("dependency-groups", {}).get(group, ())
        lines += setup.get("options.extras_require", group, fallback="").split("\n")
    for path in filter(_LISTS.fullmatch, commit.files()):
        lines += commit.text(path).splitlines()
    own_name = canonicalize_name(project.get("name") or setup.get("metadata", "name", fallback=""))
    return [str(each) for each in _parsed(lines) if canonicalize_name(each.name) != own_name]


def pinned(requirements: Iterable[str], python: str) -> list[str]:
    """With all that they need in turn, so that the task stays the same as new releases appear."""
    with scratch_folder() as folder:
        wanted, pins = Path(folder, "wanted.in"), Path(folder, "pins.txt")
        wanted.write_text("\n".join(requirements), encoding="utf-8")
        options = ("--no-header", "--no-annotate", "--python", find_interpreter(python).executable)
        done = uv("pip", "compile", *options, "--output-file", pins, wanted)
        if done.returncode:
            raise InputError(f"The requirements cannot be met on Python {python}: {done.stderr.strip()}")
        return pins.read_text(encoding="utf-8").splitlines()


def _parsed(lines: Iterable[object]) -> Iterator[Requirement]:
    for line in lines:
        with suppress(InvalidRequirement):  # an option, a comment or a path
            yield Requirement(re.split(r"\s+(?:#|--hash|\\$)", str(line).strip())[0])
