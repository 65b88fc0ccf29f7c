"""Git on the host: mirrors in the cache, and work trees that hold nothing after their start."""

import os
import shutil
from pathlib import Path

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


def resolve(source: GitSource, cache: Path, *, refresh: bool) -> tuple[Path, str]:
    """The mirror, and the commit's full name in it. `refresh` is for names that can move."""
    network = Git()
    network.update_environment(GIT_TERMINAL_PROMPT="0")
    try:
        mirror = cached(
            cache / "mirrors" / f"{digest(source.git)}.git",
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


def check_out(mirror: Path, commit: str, target: Path) -> None:
    """Fetching one commit brings its ancestors and their tags, and no other object."""
    target.mkdir()
    git = _new_repository(target)
    git.fetch(
        "--quiet", "--no-write-fetch-head", "--update-head-ok", "--update-shallow", mirror, f"{commit}:main"
    )
    git.reset("--quiet", "--hard")
    _settle(target)
    git.update_index("-q", "--refresh", with_exceptions=False)


def commit_all(target: Path, *, ignored_too: bool) -> None:
    git = _new_repository(target)
    _settle(target)
    git.add("--all", force=ignored_too)
    git.commit("--quiet", "--allow-empty", "-m", "Initial state")
    git.repack("-adq")
    shutil.rmtree(target / ".git/logs", ignore_errors=True)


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
