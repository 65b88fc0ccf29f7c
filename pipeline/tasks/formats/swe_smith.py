"""SWE-smith's Python rows, by the rules of swesmith 0.0.9.

One image serves a whole repository, and a row's `patch` puts the bug in. That harness fetches a branch with
the bug from GitHub. We make the same start from the patch, which needs no network.
"""

import base64
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from unidiff import PatchSet, UnidiffParseError

from probe_resume.graders.answer_key import REMOVED_TESTS_REF
from probe_resume.graders.ids import files_of
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import Bytes, Statement, Word
from probe_resume.pipeline.tasks.files import Row
from probe_resume.pipeline.tasks.formats.rows import CONDA, ListedRow, testbed
from probe_resume.pipeline.tasks.loaded import LoadedTask

_PYTEST = "pytest --disable-warnings --color=no --tb=no --verbose"
_RUNS_PYTEST_AS = {
    "mido/mido": f"{_PYTEST} -c /dev/null --rootdir=.",
    "pydantic/pydantic": f"/root/.local/bin/uv run --no-sync {_PYTEST}",
}
_UNITTEST = {
    "tornadoweb/tornado": "python -m tornado.test --verbose",
    "un33k/python-slugify": "python test.py --verbose",
}
# The new commit has no parent, so pruning removes the code as it was before the bug.
_START = """\
git() {{ command git -c safe.directory='*' -c user.name=start -c user.email=start@example.invalid "$@"; }}
git update-ref {ref} HEAD
git update-index -q --refresh || :
base64 -d <<<{bug} | git apply --index --whitespace=nowarn
for file in {removed}; do git --literal-pathspecs rm -qf --ignore-unmatch -- "$file"; done
find . \\( -name __pycache__ -o -name .pytest_cache \\) -prune -exec rm -rf {{}} +
export GIT_AUTHOR_DATE='946684800 +0000' GIT_COMMITTER_DATE='946684800 +0000'
git update-ref HEAD "$(git commit-tree -m Start "$(git write-tree)")"
"""
_OPPOSITE = {"+": "-", "-": "+", " ": " "}


class _Row(ListedRow):
    problem_statement: Statement = ""  # many published rows have none
    test_patch: Bytes = b""
    test_command: Word | None = None  # not in published rows


def is_smith(columns: Row) -> bool:
    return "swesmith." in str(columns.get("image_name")) or str(columns.get("repo")).startswith("swesmith/")


def smith_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    row = _Row.read(place, cells)
    if not (image := row.image):
        raise InputError(f"{place}: missing `image_name`")
    # Ids are OWNER__NAME.COMMIT.BUG, and `repo` names a mirror. Mido's test ids start at /dev.
    repo = row.instance_id.rsplit(".", 2)[0].replace("__", "/", 1)
    targets, kept = (
        tuple(x.removeprefix("../dev/") for x in ids) for ids in (row.fail_to_pass, row.pass_to_pass)
    )
    row = row.model_copy(update={"repo": repo, "fail_to_pass": targets, "pass_to_pass": kept})
    shell, command = "\n".join(CONDA), row.test_command or _test_command(repo, targets + kept)
    if not (command and row.problem_statement):
        why = (
            "It has no problem statement."
            if command
            else "Not supported: of SWE-smith, only Python tasks are."
        )
        return row.excluded(testbed(folder, image, shell), why)
    try:
        bug = PatchSet(row.patch.decode(errors="surrogateescape"))
    except UnidiffParseError:
        bug = PatchSet("")
    if not (bug and all(bug)):
        return row.excluded(
            testbed(folder, image, shell), "Its patch is no diff of text, so it has no reverse."
        )
    # As on that harness's branches, agents do not see the files with the failing tests.
    tests = {"test.py"} if repo == "un33k/python-slugify" else files_of(targets)
    removed = tuple(sorted(tests - {file.path for file in bug}))
    start = _START.format(
        ref=REMOVED_TESTS_REF,
        bug=base64.b64encode(row.patch.removesuffix(b"\n") + b"\n").decode(),
        removed=shlex.join(removed),
    )
    parser = row.log_parser or ("parse_log_unittest" if repo in _UNITTEST else "parse_log_pytest")
    key = row.key(command=command, parser=parser)
    fix = "".join(_reversed(bug)).encode(errors="surrogateescape")
    return LoadedTask(
        task=row.task(testbed(folder, image, shell, start)),
        key=key.model_copy(update={"reference_patch": fix, "removed_tests": removed}),
    )


def _test_command(repo: str, tests: Sequence[str]) -> str | None:
    """pytest gets the listed tests' files, since no others count. None for another language."""
    if repo in _UNITTEST:
        return _UNITTEST[repo]
    files = sorted({name.partition("::")[0] for name in tests if re.match(r"[^\s:]+\.\w+::", name)})
    if not any(file.endswith(".py") for file in files):
        return None
    # One of mypy's files holds thousands of cases.
    return f"{_RUNS_PYTEST_AS.get(repo, _PYTEST)} {shlex.join(tests if repo == 'python/mypy' else files)}"


def _reversed(diff: PatchSet) -> Iterator[str]:
    for file in diff:
        yield "--- " + re.sub(r'^("?)b/', r"\1a/", file.target_file) + "\n"
        yield "+++ " + re.sub(r'^("?)a/', r"\1b/", file.source_file) + "\n"
        for hunk in file:
            old, new = (hunk.target_start, hunk.target_length), (hunk.source_start, hunk.source_length)
            yield "@@ -{},{} +{},{} @@\n".format(*old, *new)
            lines: list[str] = []
            for line in hunk:
                text = line.value.removesuffix("\n") + "\n"
                if line.line_type in _OPPOSITE:
                    lines.append(_OPPOSITE[line.line_type] + text)
                elif line.line_type == "\\":  # no newline at the end of the line before
                    lines[-1] += f"\\{text}"
            for _, run in groupby(lines, lambda line: line[0] == " "):
                yield from sorted(run, key=lambda line: line[0] == "+")
