"""Takes a Harbor task's artifacts out of the agent's sandbox, trusting nothing about them."""

import posixpath
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from os import fsdecode

from probe_resume.graders.answer_key import Artifact
from probe_resume.pipeline.sandbox.interface import (
    Entry,
    Files,
    Sandbox,
    Snapshot,
    TooLarge,
    Wrecked,
    is_within,
)

ARTIFACTS = "/logs/artifacts"
LISTING = "/.probe-resume-listing"  # give the sandbox this file, so that nothing else lies in its place
MAX_BYTES, MAX_ENTRIES = 2**30, 200_000
_SECONDS_TO_LIST = 600
_MAX_LINKS = 40

Tree = dict[str, Entry]  # by what follows the artifact's own path: "" and "/a/b"


def read_artifacts(
    sandbox: Sandbox, workdir: str, artifacts: Iterable[Artifact], log: list[str]
) -> list[Tree]:
    """Harbor's rules: no devices, pipes or set-user-id bits, and no link that leads out of its artifact."""
    trees, room = [], MAX_BYTES
    for artifact in artifacts:
        source = posixpath.join(workdir, artifact.source)
        root, tree = real_path(sandbox, source), Tree()
        names = [x for x in names_below(sandbox, root) if not _is_excluded(x, artifact.exclude)]
        if len(names) > MAX_ENTRIES:
            raise TooLarge(f"the artifact {source} has over {MAX_ENTRIES:,} files")
        for path, entry in sandbox.read(root + name for name in names):
            if (room := room - len(entry.data)) < 0:
                raise TooLarge(f"the artifacts are over {MAX_BYTES >> 20:,} MiB")
            tree[path.removeprefix(root)] = _with_plain_mode(entry)
        refused = [name for name, entry in tree.items() if entry.kind == "link" and _leads_out(name, tree)]
        if "" in tree and tree[""].kind == "file" and _is_link(sandbox, source):
            refused.append("")
        log += [f"Left out, as a link that leads out of its artifact: {source}{name}" for name in refused]
        if not tree:
            log.append(f"The artifact {source} does not exist.")
        for name in refused:
            del tree[name]
        trees.append(tree)
    return trees


def replacing(start: Snapshot, root: str, old_names: Iterable[str], tree: Tree) -> Files:
    """The changes to `start` after which `root` is `tree`. What is the same there already is no change."""
    if not tree:
        return {}
    paths = {root + name for name in old_names}
    changed: dict[str, Entry | None] = {root + name: entry for name, entry in tree.items()}
    gone = dict.fromkeys(paths - changed.keys())
    for path, old in start.read(paths & changed.keys()):
        if _with_plain_mode(old) == changed[path]:
            del changed[path]
    return gone | changed


def names_below(sandbox: Sandbox, root: str) -> list[str]:
    """Of the files, folders and links at `root`, as a Tree has them."""
    command = rf"find {shlex.quote(root)} \( -type f -o -type d -o -type l \) -print0 >{LISTING} 2>/dev/null"
    if sandbox.shell.run(command, _SECONDS_TO_LIST).timed_out:
        raise Wrecked(f"listing {root} timed out")
    # The agent may have replaced `find`.
    paths = (x for x in listed(sandbox) if is_within(x, [root]) and x == posixpath.normpath(x))
    return [path.removeprefix(root) for path in paths]


def listed(sandbox: Sandbox) -> list[str]:
    return [fsdecode(x) for _, entry in sandbox.read([LISTING]) for x in entry.data.split(b"\0")[:-1]]


def real_path(state: Sandbox | Snapshot, path: str) -> str:
    """With the links of that state followed, since its files are read and written by literal paths."""
    *_, real = _steps(path, lambda place: dict(state.read([place])).get(place))
    return real or posixpath.normpath(path)


def _is_link(sandbox: Sandbox, path: str) -> bool:
    folder, name = posixpath.split(path)
    return any(x.kind == "link" for _, x in sandbox.read([posixpath.join(real_path(sandbox, folder), name)]))


def _leads_out(name: str, tree: Tree) -> bool:
    """By way of other links too, and even if it comes back, since what lies outside is the verifier's."""
    top = "/artifact"
    steps = _steps(top + name, lambda place: tree.get(place.removeprefix(top)))
    return not name or not all(is_within(step, [top]) for step in steps)


def _steps(path: str, find: Callable[[str], Entry | None]) -> Iterator[str]:
    """Each place on the way to an absolute path. The last is empty if its links lead round in a circle."""
    real, ahead, links = "/", [name for name in path.split("/") if name][::-1], 0
    if not ahead:
        yield real
    while ahead:
        place = posixpath.normpath(posixpath.join(real, ahead.pop()))
        if not ((entry := find(place)) and entry.kind == "link"):
            real = place
        elif (links := links + 1) > _MAX_LINKS:
            yield ""
            return
        else:
            real = "/" if entry.data.startswith(b"/") else real
            ahead += fsdecode(entry.data).split("/")[::-1]
        yield real


def _is_excluded(name: str, patterns: Iterable[str]) -> bool:
    """As by tar in the artifact's folder: a pattern may match any run of whole names in ./a/b."""
    return bool(name) and any(fnmatchcase(f"/.{name}/", f"*/{pattern.rstrip('/')}/*") for pattern in patterns)


def _with_plain_mode(entry: Entry) -> Entry:
    is_program = entry.kind != "file" or entry.mode & 0o100
    return replace(entry, mode=(entry.mode & (0o755 if is_program else 0o644)) | 0o600)
