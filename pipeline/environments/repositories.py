"""Git on the host: mirrors in the cache, and work trees that hold nothing after their start."""

import logging
import os
import posixpath
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from git import Git, GitCommandError

from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.spec import GitSource

# One date for every file and first commit: the same source then gives the same repository.
_EPOCH = 1_600_000_000
_NO_USER_SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
    **{f"GIT_{who}_NAME": "probe-resume" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "start@sandbox.invalid" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_DATE": f"{_EPOCH} +0000" for who in ("AUTHOR", "COMMITTER")},
}


# Parts of a history end this many first parents apart, so that nearby commits have the same parts.
_STRIDES = (4096, 256, 16)
_SHARED_REF = "refs/shared"
_SHORT_HISTORY = 200

log = logging.getLogger(__name__)


class HistoryPart(NamedTuple):
    tip: str  # this part and those before it hold that commit, its ancestors and nothing else
    pack: Path  # a folder of pack files


def resolve(source: GitSource, cache: Path, *, refresh: bool) -> tuple[Path, str]:
    """The mirror, and the commit's full name in it. `refresh` is for names that can move."""
    network = Git()
    network.update_environment(GIT_TERMINAL_PROMPT="0")
    try:
        mirror = cached(
            _mirror_of(source.git, cache),
            lambda folder: network.clone("--mirror", "--quiet", "--", source.git, folder),
        )
        with FileLock(f"{mirror}.lock"):
            if refresh or not _commit_in(mirror, source.commit):
                network(git_dir=str(mirror)).fetch("--quiet", "origin")
            if not (commit := _commit_in(mirror, source.commit)):
                raise Ungradable("invalid_task", f"{source.git} has no commit {source.commit}")
    except GitCommandError as error:
        raise HarnessFault(f"{source.git} could not be mirrored:{error.stderr}") from error
    return mirror, commit


def fill_mirror(url: str, clone: str, commit: str, cache: Path) -> None:
    """Give the mirror of `url` a commit from a clone on this machine, so that it needs no network for it."""

    def create(folder: Path) -> None:
        Git().init("--quiet", "--bare", "--template=", folder)
        Git()(git_dir=str(folder)).remote("add", "--mirror=fetch", "--", "origin", url)

    mirror = cached(_mirror_of(url, cache), create)
    with FileLock(f"{mirror}.lock"):
        try:
            fetch = ("--quiet", "--update-shallow", "--", clone, f"{commit}:refs/kept/{commit}")
            Git()(git_dir=str(mirror)).fetch(*fetch)
        except GitCommandError as error:
            raise HarnessFault(f"{clone} could not be read:{error.stderr}") from error


def shared_history(source: GitSource, cache: Path) -> list[HistoryPart]:
    """Most of the commit's ancestors, oldest first, in parts that other tasks of its repository have too."""
    mirror, commit = resolve(source, cache, refresh=False)
    if (mirror / "shallow").exists():
        return []
    line = Git()(git_dir=str(mirror)).rev_list("--first-parent", "--reverse", commit).split()
    tips = [line[n - 1] for n in sorted({len(line) - len(line) % stride for stride in _STRIDES}) if n]

    def pack(revisions: str, folder: Path) -> None:
        def run(*arguments: str | Path) -> None:
            command = ["git", f"--git-dir={mirror}", *arguments]
            subprocess.run(command, input=revisions.encode(), capture_output=True, check=True)

        # Packing would meet a missing file late, and leave its unfinished pack in the mirror.
        run("rev-list", "--objects", "--quiet", "--stdin")
        folder.mkdir()
        run("pack-objects", "-q", "--revs", "--delta-base-offset", folder / "pack")
        _settle(folder)

    spans = [f"{tip}\n^{before}\n" if before else f"{tip}\n" for before, tip in pairwise(["", *tips])]
    try:
        packs = [cached(cache / "histories" / digest(span), partial(pack, span)) for span in spans]
    except subprocess.CalledProcessError:  # it lacks old files, which `check_out` copes with
        return []
    return list(map(HistoryPart, tips, packs))


def check_out(source: GitSource, cache: Path, target: Path, without: Sequence[HistoryPart] = ()) -> None:
    """With its submodules. Fetching one commit brings its ancestors and their tags, and no other object.

    The repository works only once the packs of `without` are added to it.
    """
    mirror, commit = resolve(source, cache, refresh=False)
    target.mkdir(exist_ok=True)
    git = _new_repository(target)
    borrowed = {target / ".git/objects/pack" / x.name: x for part in without for x in part.pack.iterdir()}
    for link, pack in borrowed.items():
        link.symlink_to(pack.absolute())
    if without:
        git.update_ref(_SHARED_REF, without[-1].tip)  # tells the fetch what it need not bring
    _fetch(git, mirror, commit, source.git)
    git.update_ref("-d", _SHARED_REF)
    git.reset("--quiet", "--hard")
    for path, submodule in _submodules(git, source.git):
        check_out(submodule, cache, target / path)
    _settle(target)
    git.update_index("-q", "--refresh", with_exceptions=False)
    for link in borrowed:
        link.unlink()


def commit_all(target: Path, *, ignored_too: bool) -> None:
    git = _new_repository(target)
    _settle(target)
    git.add("--all", force=ignored_too)
    git.commit("--quiet", "--allow-empty", "-m", "Initial state")
    git.repack("-adq")
    shutil.rmtree(target / ".git/logs", ignore_errors=True)


def _mirror_of(url: str, cache: Path) -> Path:
    return cache.absolute() / "mirrors" / f"{digest(url)}.git"


def _fetch(git: Git, mirror: Path, commit: str, origin: str) -> None:
    """With less history where the mirror lacks old files, as that of a partial clone does."""
    options = ("--quiet", "--no-write-fetch-head", "--update-head-ok", "--update-shallow")
    for depth in (None, _SHORT_HISTORY, 1):
        try:
            git.fetch(*options, mirror, f"{commit}:main", depth=depth)
        except GitCommandError as error:
            complaint = error.stderr
            continue
        if depth:
            log.warning("%s lacks old files, so %.10s gets a history of depth %d.", origin, commit, depth)
        return
    raise HarnessFault(
        f"{origin} could not be read. If it is a partial clone, give its remote's URL.{complaint}"
    )


def _submodules(git: Git, origin: str) -> Iterator[tuple[str, GitSource]]:
    """Those that `git submodule update --init` would check out."""
    rows = (
        row.split("\t", 1) for row in git.ls_files("--stage", "-z").split("\0") if row.startswith("160000")
    )
    commits = {path: mode_and_commit.split()[1] for mode_and_commit, path in rows}
    listing = (
        git.config("--blob", "HEAD:.gitmodules", "--list", "-z", with_exceptions=False) if commits else ""
    )
    settings = dict(row.split("\n", 1) for row in listing.split("\0") if "\n" in row)
    for key, path in settings.items():
        name = key.removesuffix(".path")
        url = settings.get(f"{name}.url")
        if url and path in commits and settings.get(f"{name}.update") != "none":
            commit = commits.pop(path)
            yield path, GitSource(git=_submodule_origin(origin, path, url, commit), commit=commit)


def _submodule_origin(origin: str, path: str, url: str, commit: str) -> str:
    if not _is_remote(origin):
        clone = Path(origin.removeprefix("file://"))
        if _commit_in(clone / path / ".git", commit):  # checked out already, so no network is needed
            return str(clone / path)
        # A relative address starts at the clone's own origin.
        origin = Git(clone).config("remote.origin.url", with_exceptions=False) or origin
    elif not (_is_remote(url) or url.startswith(("./", "../"))):
        raise Ungradable("invalid_task", f"{origin} has a submodule at {url}, which is no remote address")
    if not url.startswith(("./", "../")):
        return url
    host, folder = re.findall(r"(?s)^(\w+://[^/]*|[^/]*:|)(.*)", origin)[0]
    return str(host + posixpath.normpath(f"{folder}/{url}"))


def _is_remote(url: str) -> bool:
    return bool(re.match(r"(?:https?|ssh|git)://|[\w.@-]+:(?!:|//)", url))


def _commit_in(mirror: Path, name: str) -> str:
    arguments = ("--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return str(Git()(git_dir=str(mirror)).rev_parse(*arguments, with_exceptions=False))


def _new_repository(target: Path) -> Git:
    git = Git(target)
    git.update_environment(**_NO_USER_SETTINGS)
    git.init("--quiet", "--template=", "--initial-branch=main")
    with (target / ".git/config").open("a") as config:
        # Inode numbers and ctimes differ in every fork; trusting them would rehash the whole tree.
        config.write("[core]\n\tcheckStat = minimal\n\ttrustctime = false\n[gc]\n\tauto = 0\n")
        config.write("[maintenance]\n\tauto = false\n")
    (target / ".git/info").mkdir()
    (target / ".git/info/exclude").write_text("__pycache__/\n")
    return git


def _settle(target: Path) -> None:
    shutil.rmtree(target / ".git/logs", ignore_errors=True)  # they name the mirror
    for path in target.rglob("*"):
        os.utime(path, (_EPOCH, _EPOCH), follow_symlinks=False)
