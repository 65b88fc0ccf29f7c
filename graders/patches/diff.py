"""The patch from the initial state to another, made by the host's git in a repository of its own."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from probe_resume.graders.candidate import parents
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.sandbox.interface import Entry, Snapshot, TooLarge

MAX_FILE_BYTES = 32 * 2**20
MAX_TOTAL_BYTES = 512 * 2**20
MAX_DEPTH = 100
_MAX_GIT_KB = 4 * 2**20
_COMMIT = b"commit refs/heads/%s\ncommitter - <-> 0 +0000\ndata 0\n"
_NEVER = re.compile(r"(?i)(?:^|/)(?:\.git|__pycache__|\.pytest_cache)(?:/|$)|\.py[co]$")


def diff_states(initial: Snapshot, state: Snapshot) -> bytes:
    """Ignored files, bytecode, and huge or very deep files are left out. The result is valid UTF-8.

    Raises TooLarge past MAX_TOTAL_BYTES.
    """
    root = initial.workdir.rstrip("/") + "/"
    inside = {path.removeprefix(root): how for path, how in state.changes().items() if path.startswith(root)}
    names = _possible_in_git(inside)
    if not names:
        return b""
    with scratch_repository() as repo:
        with (repo / ".git/config").open("a") as config:  # or newer gits refuse names such as git~1
            config.write("[core]\nprotectNTFS = false\n")
        names -= _ignored(repo, root, names, initial, state)
        with tempfile.TemporaryFile() as stream, (repo / ".git/info/attributes").open("wb") as attributes:
            stream.write(_COMMIT % b"new")
            shown, total = {name for name in names if inside[name] == "deleted"}, 0
            for name, entry in _read(state, root, names):
                if (total := total + len(entry.data)) > MAX_TOTAL_BYTES:
                    raise TooLarge(f"the changes are over {MAX_TOTAL_BYTES >> 20} MB")
                if len(entry.data) <= MAX_FILE_BYTES:
                    shown.add(name)
                    _add(stream, attributes, name, entry)
            stream.write(_COMMIT % b"old")
            for name, entry in _read(initial, root, shown):  # or a file left out would seem deleted
                _add(stream, attributes, name, entry)
            stream.seek(0)
            _git(repo, "fast-import", "--quiet", stdin=stream)
        return _git(repo, "diff", "--binary", "--no-renames", "old", "new", "--")


def ignored_paths(initial: Snapshot, state: Snapshot, paths: Iterable[str]) -> set[str]:
    """Those of the repository's paths that a patch leaves out because git ignores them."""
    root = initial.workdir.rstrip("/") + "/"
    names = _possible_in_git(path.removeprefix(root) for path in paths)
    if not names:
        return set()
    with scratch_repository() as repo:
        return {root + name for name in _ignored(repo, root, names, initial, state)}


def _possible_in_git(names: Iterable[str]) -> set[str]:
    return {name for name in names if not _NEVER.search(name) and name.count("/") < MAX_DEPTH}


def _ignored(repo: Path, root: str, names: set[str], initial: Snapshot, state: Snapshot) -> set[str]:
    """By the state's .gitignore files. What git tracked at the start is never ignored."""
    rules = {".gitignore"} | {f"{folder}/.gitignore" for name in names for folder in parents(name)}
    trusted = _read(initial, root, [".git/index", ".git/info/exclude"])
    for name, entry in [*trusted, *_read(state, root, rules)]:
        if entry.kind == "file":
            with suppress(OSError):  # a path too long for the host
                (repo / name).parent.mkdir(parents=True, exist_ok=True)
                (repo / name).write_bytes(entry.data)
    tracked = set(_git(repo, "ls-files", "-z").split(b"\0"))
    with tempfile.TemporaryFile() as stream:
        # "./" keeps a leading colon from being read as pathspec magic.
        stream.writelines(b"./%s\0" % name for name in set(map(os.fsencode, names)) - tracked)
        stream.seek(0)
        ignored = _git(repo, "check-ignore", "--no-index", "--stdin", "-z", stdin=stream)
    return {os.fsdecode(name[2:]) for name in ignored.split(b"\0") if name}


def _read(snapshot: Snapshot, root: str, names: Iterable[str]) -> Iterator[tuple[str, Entry]]:
    paths = {root + name for name in names}
    try:
        for path, entry in snapshot.read(sorted(paths)):
            paths.discard(path)
            yield path.removeprefix(root), entry
    except TooLarge:
        for path in sorted(paths):
            with suppress(TooLarge):
                yield from ((path.removeprefix(root), entry) for _, entry in snapshot.read([path]))


def _add(stream: IO[bytes], attributes: IO[bytes], name: str, entry: Entry) -> None:
    if entry.kind == "folder" or (entry.kind == "link" and ".gitmodules" in name.lower().split("/")):
        return  # git holds neither
    mode = b"120000" if entry.kind == "link" else b"100755" if entry.mode & 0o100 else b"100644"
    stream.write(b"M %s inline %s\ndata %d\n%s\n" % (mode, _quoted(name), len(entry.data), entry.data))
    try:
        entry.data.decode()
    except UnicodeDecodeError:  # as a binary patch, it survives JSON
        attributes.write(_quoted("/" + re.sub(r"[][*?\\]", r"\\\g<0>", name)) + b" -diff\n")


def _quoted(name: str) -> bytes:
    return b'"%s"' % re.sub(rb"[^\w./-]", lambda byte: b"\\%03o" % byte[0][0], os.fsencode(name))


@contextmanager
def scratch_repository() -> Iterator[Path]:
    with scratch_folder() as folder:
        # All that git needs of a repository. `git init` would take as long as the work in it.
        for name in ("objects", "refs", "info"):
            Path(folder, ".git", name).mkdir(parents=True)
        Path(folder, ".git/HEAD").write_text("ref: refs/heads/main\n")
        yield Path(folder)


def run_git(
    repo: Path, *arguments: str, stdin: IO[bytes] | None = None
) -> subprocess.CompletedProcess[bytes]:
    # No HOME and no system file: the user's git settings must not shape a patch.
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    # A few bytes of binary delta can ask for any amount of memory.
    bounded = ["sh", "-c", f'ulimit -v {_MAX_GIT_KB} 2>/dev/null; exec git "$@"', "git", *arguments]
    done = subprocess.run(bounded, cwd=repo, env=env, stdin=stdin, capture_output=True)
    if done.returncode not in (0, 1, 128):  # git did not start, or was killed
        raise _fault(arguments[0], done)
    return done


def _git(repo: Path, *arguments: str, stdin: IO[bytes] | None = None) -> bytes:
    done = run_git(repo, *arguments, stdin=stdin)
    if done.returncode and (arguments[0], done.returncode) != ("check-ignore", 1):  # 1: none is ignored
        raise _fault(arguments[0], done)
    return done.stdout


def _fault(command: str, done: subprocess.CompletedProcess[bytes]) -> HarnessFault:
    return HarnessFault(
        f"git {command} ended with {done.returncode}: {done.stderr.decode(errors='replace').strip()}"
    )
