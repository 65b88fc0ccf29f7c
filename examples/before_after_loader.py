"""A complete task loader. Each task is a folder that holds a project before and after a fix:

    NAME/statement.md
    NAME/before/    what agents start with
    NAME/after/     the same with the fix, and with new tests in new files, tests/test_*.py

probe-resume validate FOLDER --loader examples.before_after_loader:load --out runs/check
"""

import ast
import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

from probe_resume import InputError


def load(source: str) -> Iterator[dict[str, object]]:
    statements = sorted(Path(source).absolute().glob("*/statement.md"))
    if not statements:
        raise InputError(f"{source}: no folder in it has a statement.md")
    for statement in statements:
        task = statement.parent
        before, after = _modules(task / "before"), _modules(task / "after")
        tests = [name for name in after if name.startswith("tests/test_")]
        yield {
            "instance_id": task.name,
            "problem_statement": statement.read_text(encoding="utf-8"),
            "patch": _diff(before, after, [name for name in before | after if name not in tests]),
            "test_patch": _diff(before, after, tests),
            "FAIL_TO_PASS": _test_ids(after, [name for name in tests if name not in before]),
            "PASS_TO_PASS": _test_ids(after, [name for name in tests if name in before]),
            "environment": {
                "source": {"folder": str(task / "before")},
                "python": f"{sys.version_info.major}.{sys.version_info.minor}",
                "requirements": ["pytest==8.3.5"],
                "test_command": "python -m pytest -rA tests",
            },
        }


def _modules(folder: Path) -> dict[str, str]:
    """The text of each Python file, ending in a newline."""
    return {
        path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8").removesuffix("\n") + "\n"
        for path in sorted(folder.rglob("*.py"))
    }


def _diff(before: dict[str, str], after: dict[str, str], names: list[str]) -> str:
    lines: list[str] = []
    for name in names:
        old, new = (files.get(name, "").splitlines(keepends=True) for files in (before, after))
        lines += difflib.unified_diff(
            old, new, f"a/{name}" if old else "/dev/null", f"b/{name}" if new else "/dev/null"
        )
    return "".join(lines)


def _test_ids(files: dict[str, str], names: list[str]) -> list[str]:
    return [
        f"{name}::{node.name}"
        for name in names
        for node in ast.parse(files[name]).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]
