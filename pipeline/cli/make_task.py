"""The `make-task` command."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from probe_resume.pipeline.batch.options import SandboxOptions
from probe_resume.pipeline.cli import options
from probe_resume.pipeline.cli.options import with_flags
from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.text import read_text


@with_flags(SandboxOptions)
def make_task(
    repo: Annotated[str, Argument(metavar="REPO", help="A git repository: a path or a URL.")],
    commit: Annotated[str, Argument(metavar="COMMIT", help="It fixes something, and tests the fix.")],
    out: Annotated[
        Path | None, Option(parser=options.path, metavar="FILE", help="Add the row to this JSON Lines file.")
    ] = None,
    statement: Annotated[
        Path | None,
        Option(
            parser=options.path, metavar="FILE", help="What the agent is told. Default: the commit's message."
        ),
    ] = None,
    instance_id: Annotated[str | None, Option("--id", metavar="ID", help="Default: REPO-COMMIT.")] = None,
    tier: Annotated[str | None, Option(metavar="NAME", help="Default: untiered.")] = None,
    python: Annotated[str | None, Option(metavar="VERSION", help="Default: this one.")] = None,
    requirement: Annotated[
        list[str] | None, Option(metavar="PACKAGE", help="Besides those that it declares; repeatable.")
    ] = None,
    install: Annotated[str | None, Option(metavar="COMMAND", help="Run once, with no network.")] = None,
    test_command: Annotated[
        str | None, Option(metavar="COMMAND", help="Default: pytest on the commit's test files.")
    ] = None,
    test_timeout: Annotated[float | None, Option(min=1, metavar="SECONDS", help="Default: 1800.")] = None,
    **flags: Any,
) -> None:
    """Turn a fix commit into a validated task row."""
    from probe_resume.pipeline.report.figures import visible
    from probe_resume.pipeline.tasks.authoring import make_task as authoring

    chosen = {
        "instance_id": instance_id,
        "statement": statement and read_text(statement),
        "tier": tier,
        "python": python,
        "requirements": requirement,
        "install": install,
        "test_command": test_command,
        "test_timeout": test_timeout,
    }
    recipe = authoring.Recipe.model_validate({name: x for name, x in chosen.items() if x is not None})
    if out:
        _ids_in(out)  # a file that cannot be added to is refused before the tests run
    try:
        row = authoring.make_task(repo, commit, recipe, SandboxOptions.gather(flags).sandbox)
    except HarnessFault as fault:
        print(visible(f"Error: {fault}"), file=sys.stderr)
        raise Exit(1) from None
    if out:
        _append(row, out)
    else:
        print(json.dumps(row))
    counts = f"{len(row['FAIL_TO_PASS'])} FAIL_TO_PASS, {len(row['PASS_TO_PASS'])} PASS_TO_PASS"
    print(visible(f"Made and validated {row['instance_id']}: {counts}."), file=sys.stderr)
    if not statement:
        print(
            "Its statement is the commit's message. If that gives the fix away, use --statement.",
            file=sys.stderr,
        )


def _ids_in(path: Path) -> set[str]:
    try:
        if path.suffix == ".jsonl":
            lines = read_text(path).split("\n") if path.exists() else []
            return {json.loads(line)["instance_id"] for line in lines if line.strip()}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} holds something other than task rows, one on each line.") from None
    raise InputError(f"--out takes a file named *.jsonl, not {path}.")


def _append(row: dict[str, Any], path: Path) -> None:
    if row["instance_id"] in _ids_in(path):
        raise InputError(
            f"{path} has a task {row['instance_id']} already. Remove it, or choose another --id."
        )
    gap = "\n" if path.exists() and read_text(path)[-1:] not in ("", "\n") else ""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{gap}{json.dumps(row)}\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
