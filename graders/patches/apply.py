"""Turn a patch into whole files, with the host's `git apply` on copies of the files that it names.

Nothing of the patch runs, nothing is reversed, and context must match.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from probe_resume.graders.candidate import parents
from probe_resume.graders.patches.diff import MAX_DEPTH, MAX_TOTAL_BYTES, run_git, scratch_repository
from probe_resume.graders.patches.repair import BadPatch, FileDiff, Patch
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.sandbox.interface import Entry, Files, Snapshot, TooLarge

MAX_PATCH_BYTES = 64 * 2**20
# Git ends its message with the system's error. Before that come names, which the patch chose.
_OUR_FAULT = re.compile(
    ": (?:No space left on device|(?:Disk q|Q)uota exceeded"
    "|Input/output error|Too many open files(?: in system)?)$"
)


@dataclass(frozen=True)
class Applied:
    files: Files  # by absolute path, ready for `fork`
    repairs: tuple[str, ...]


def apply_patch(text: bytes, onto: Snapshot) -> Applied:
    """Raises BadPatch."""
    if len(text) > MAX_PATCH_BYTES:
        raise BadPatch(f"The patch is over {MAX_PATCH_BYTES // 2**20} MB.")
    patch, root = Patch(text), onto.workdir.rstrip("/") + "/"
    is_intact = not patch.repairs
    diffs = [diff for diff in patch.files if _is_usable(diff, patch.repairs)]
    for diff in diffs:
        diff.add_prefixes(lambda top: any(onto.read([root + top.decode()])))
    if not diffs:
        raise BadPatch("The patch holds no change to a file.")
    with scratch_repository() as repo:
        (repo / ".git/info/attributes").write_text("* -text -ident -working-tree-encoding\n")
        names = list(zip(_names(repo, diffs, "--reverse")[::-1], _names(repo, diffs), strict=True))
        before = _copy(onto, root, {name for pair in names for name in pair}, repo)
        for diff, (old, _) in zip(diffs, names, strict=True):
            if diff.has(b"deleted file") and not diff.hunks:  # of a binary file, whose content is not given
                _empty(diff, old, before, repo)
        # With no context, git would put a hunk at the end of its file.
        has_context = all(hunk.side(b"-") or not hunk.old_start for diff in diffs for hunk in diff.hunks)
        if not (is_intact and has_context and _applies(repo, diffs)):
            _apply_fitted(patch, diffs, names, repo)
        after = dict(_files_in(repo))
    changed = {name: _as_entry(entry, before.get(name)) for name, entry in after.items()}
    written = {new for _, new in names}
    files: dict[str, Entry | None] = {
        name: changed.get(name) for name in before | changed if name in written or name not in changed
    }
    if all(entry == before.get(name) for name, entry in files.items()):
        raise BadPatch("The patch changes nothing: the repository has all of it already. Is it reversed?")
    return Applied({root + name: files[name] for name in sorted(files)}, tuple(dict.fromkeys(patch.repairs)))


def key_files(patch: bytes, name: str, initial: Snapshot) -> Files:
    """For a task's own patch, which may be empty and must apply. `name` is for the message."""
    try:
        return apply_patch(patch, initial).files if patch.strip() else {}
    except BadPatch as problem:
        raise Ungradable("invalid_task", f"The {name} does not apply: {problem}") from problem


def _is_usable(diff: FileDiff, repairs: list[str]) -> bool:
    name = os.fsdecode((diff.header or diff.names)[0].split()[-1]).removeprefix("b/")
    lines = [line for hunk in diff.hunks for line in hunk.lines]
    if diff.has(rb".* 160000$") or (lines and all(x[1:].startswith(b"Subproject commit ") for x in lines)):
        repairs.append(f"left out the submodule {name}")
        return False
    if diff.has(b"Binary files ") and not diff.has(b"deleted file"):
        repairs.append(f"left out {name}, whose content is not in the patch")
        return False
    return bool(diff.hunks) or diff.changes_file


def _git_apply(repo: Path, diffs: Sequence[FileDiff], *options: str) -> bytes:
    (repo / ".git/patch").write_bytes(b"".join(diff.text() for diff in diffs))
    done = run_git(repo, "apply", "--whitespace=nowarn", *options, ".git/patch")
    if not done.returncode:
        return done.stdout
    said = re.sub(r"(?m)^(?:error|fatal): ", "", done.stderr.decode(errors="replace")).strip()
    last = said.rpartition("\n")[2][-300:]
    raise HarnessFault(f"git apply failed: {last}") if _OUR_FAULT.search(last) else BadPatch(f"{last}.")


def _applies(repo: Path, diffs: Sequence[FileDiff]) -> bool:
    """Git checks every file before it writes one, so a refusal leaves them as they were."""
    try:
        _git_apply(repo, diffs)
    except BadPatch as problem:
        if "unable to" in str(problem):  # to write, when it was past those checks
            raise
        return False
    return True


def _apply_fitted(patch: Patch, diffs: list[FileDiff], names: list[tuple[str, str]], repo: Path) -> None:
    waiting: dict[str, FileDiff] = {}
    files = dict(_files_in(repo))

    def apply_waiting() -> None:
        if waiting:
            _git_apply(repo, list(waiting.values()), "--unidiff-zero", "--allow-overlap")
        waiting.clear()

    for diff, (old, new) in zip(diffs, names, strict=True):
        if new in waiting:  # a later commit's change to the same file
            apply_waiting()
            files = dict(_files_in(repo))
        source = files.get(old)
        creates = diff.has(b"new file") or not any(hunk.side(b"-") or hunk.old_start for hunk in diff.hunks)
        deletes = diff.has(b"deleted file") or any(x.startswith(b"+++ /dev/null") for x in diff.names)
        added = b"".join(line for hunk in diff.hunks for line in hunk.side(b"+"))
        is_created = source and creates and diff.hunks and source.data == added
        if is_created or (deletes and not source):
            patch.repairs.append(f"left out {new}, which is as the patch would leave it")
            continue
        if source and not creates:
            patch.fit(diff, source.data, old)
        if diff.hunks or diff.changes_file:
            waiting[new] = diff
    apply_waiting()


def _names(repo: Path, diffs: Sequence[FileDiff], *options: str) -> list[str]:
    """The file that each diff writes or deletes, as git reads it."""
    rows = _git_apply(repo, diffs, "--numstat", "-z", *options).split(b"\0")[:-1]
    if len(rows) != len(diffs):
        raise BadPatch("A diff's header cannot be read.")
    names = [row.split(b"\t", 2)[2] for row in rows]
    for name in names:
        parts = name.lower().split(b"/")
        if not {b"", b".", b"..", b".git"}.isdisjoint(parts):
            raise BadPatch(f"The path {os.fsdecode(name)!r} is outside the repository's files.")
        if max(map(len, parts)) > 255 or len(name) > 2048 or len(parts) > MAX_DEPTH:
            raise BadPatch(f"No file can be named {os.fsdecode(name[:80])!r}.")
    return list(map(os.fsdecode, names))


def _copy(onto: Snapshot, root: str, names: set[str], repo: Path) -> dict[str, Entry]:
    """Put these files in `repo`, and any link or file that stands where a folder of theirs should."""
    wanted = names | {folder for name in names for folder in parents(name)}
    try:
        found = {
            path.removeprefix(root): entry for path, entry in onto.read(root + x for x in sorted(wanted))
        }
    except TooLarge as problem:
        raise BadPatch(str(problem)) from problem
    files = {name: entry for name, entry in found.items() if entry.kind != "folder"}
    for name, entry in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        if entry.kind == "link":
            (repo / name).symlink_to(os.fsdecode(entry.data))
        else:
            (repo / name).write_bytes(entry.data)
            (repo / name).chmod(0o700 if entry.mode & 0o100 else 0o600)
    return files


def _empty(diff: FileDiff, name: str, before: Mapping[str, Entry], repo: Path) -> None:
    diff.header = [line for line in diff.header if line.startswith((b"diff --git ", b"deleted file"))]
    if name in before and before[name].kind == "file":
        (repo / name).write_bytes(b"")


def _files_in(repo: Path) -> Iterator[tuple[str, Entry]]:
    """No link is followed."""
    folders, total = [str(repo)], 0
    while folders:
        for item in list(os.scandir(folders.pop())):
            name = item.path.removeprefix(f"{repo}/")
            if item.is_symlink():
                yield name, Entry(os.fsencode(os.readlink(item)), kind="link")
            elif item.is_file():
                if (total := total + item.stat().st_size) > MAX_TOTAL_BYTES:
                    raise BadPatch(f"The patched files are over {MAX_TOTAL_BYTES >> 20} MB.")
                yield name, Entry(Path(item).read_bytes(), 0o755 if item.stat().st_mode & 0o100 else 0o644)
            elif name != ".git":
                folders.append(item.path)


def _as_entry(made: Entry, source: Entry | None) -> Entry:
    """Git knows only whether a file is executable, so the rest of its mode is kept."""
    if source and source.kind == made.kind and (made.kind == "link" or not (source.mode ^ made.mode) & 0o100):
        made = replace(made, mode=source.mode)
    if source and (source.kind, source.data) == (made.kind, made.data):  # as chmod would leave it
        return replace(made, mtime_ns=source.mtime_ns)
    # Bytecode is trusted by size and whole-second mtime, so the new file must be plainly newer.
    return replace(made, mtime_ns=max(time.time_ns(), ((source and source.mtime_ns) or 0) + 10**9))
