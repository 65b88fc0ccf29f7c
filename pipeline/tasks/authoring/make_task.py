"""From a fix commit to a validated task row."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from probe_resume.graders.answer_key import ListedTests
from probe_resume.graders.discovery import discover
from probe_resume.pipeline.core.errors import HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.authoring.commit import FixCommit
from probe_resume.pipeline.tasks.authoring.requirements import declared_requirements, pinned
from probe_resume.pipeline.tasks.swebench import swebench_task

Row = dict[str, Any]
_TEST_MODULE = re.compile(r"(?s)(?:.*/)?(?:test[^/]*|[^/]*_tests?)\.py")


class Recipe(Plain):
    """What the user may choose. The rest is read from the commit."""

    instance_id: str | None = None
    statement: str | None = None
    tier: str | None = None
    python: str = f"{sys.version_info.major}.{sys.version_info.minor}"
    requirements: tuple[str, ...] = ()
    install: str | None = None
    test_command: str | None = None
    test_timeout: float = 1800


def make_task(repo: str, commit: str, recipe: Recipe, settings: SandboxSettings) -> Row:
    """Raises InputError, with the evidence, where the commit makes no gradable task."""
    try:
        try:
            row = _draft(FixCommit.find(repo, commit, settings.cache), recipe)
        except HarnessFault as fault:  # a repository or a Python that is not to be had
            raise InputError(" ".join(str(fault).split())) from None
        return _with_tests(row, recipe.test_timeout, settings)
    except Ungradable as problem:
        raise InputError(f"{commit} makes no task ({problem.reason}). {problem}") from None


def _draft(commit: FixCommit, recipe: Recipe) -> Row:
    fix, tests = commit.split()
    if not (fix and tests):
        raise Ungradable("invalid_task", f"It changes {'no test' if fix else 'nothing but tests'}.")
    files = commit.files()
    name = re.sub(r"\W+", "-", Path(commit.source).name.removesuffix(".git"))
    roots = [f"/testbed/{top}" for top in ("src", "lib") if _is_import_root(top, files)]
    modules = [path for path in tests if _TEST_MODULE.fullmatch(path) and path in files]
    # Without that option, one file that cannot import before the fix would hide all the others' tests.
    pytest = ["python", "-m", "pytest", "-rA", "--continue-on-collection-errors", *modules]
    return {
        "instance_id": recipe.instance_id or f"{name}-{commit.commit[:10]}",
        "repo": name,
        "base_commit": commit.parent,
        "problem_statement": recipe.statement or commit.message,
        **({"tier": recipe.tier} if recipe.tier else {}),
        "patch": commit.patch(fix).decode(errors="surrogateescape"),
        "test_patch": commit.patch(tests).decode(errors="surrogateescape"),
        "FAIL_TO_PASS": [],
        "PASS_TO_PASS": [],
        "environment": {
            "source": {"git": commit.source},
            "python": recipe.python,
            "requirements": _requirements(commit, recipe),
            "env": {"PYTHONPATH": ":".join([*roots, "/testbed"])},
            **({"install": recipe.install} if recipe.install else {}),
            "test_command": recipe.test_command or shlex.join(pytest),
        },
    }


def _is_import_root(folder: str, files: Sequence[str]) -> bool:
    holds_python = any(path.startswith(f"{folder}/") and path.endswith(".py") for path in files)
    return holds_python and f"{folder}/__init__.py" not in files


def _requirements(commit: FixCommit, recipe: Recipe) -> list[str]:
    for text in recipe.requirements:
        try:
            Requirement(text)
        except InvalidRequirement:
            raise InputError(f"--requirement takes a package, such as six==1.16, not {text!r}.") from None
    runner = ["pytest"] if "pytest" in (recipe.test_command or "pytest") else []
    return pinned([*declared_requirements(commit), *recipe.requirements, *runner], recipe.python)


def _with_tests(row: Row, timeout: float, settings: SandboxSettings) -> Row:
    loaded = swebench_task("The new row", row, Path.cwd())
    assert isinstance(loaded.key, ListedTests)
    environment = loaded.task.environment
    with Backends(settings) as backends, prepare(environment, backends.choose(environment)) as prepared:
        key = discover(loaded.key, prepared.initial, timeout)
        key.grader(prepared.base, prepared.initial, timeout).validate(settings.cache, 2, settings)
    return row | {"FAIL_TO_PASS": list(key.fail_to_pass), "PASS_TO_PASS": list(key.pass_to_pass)}
