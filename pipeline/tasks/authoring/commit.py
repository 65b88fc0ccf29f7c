"""A fix commit, split into the fix and its tests."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from git import Git, GitCommandError

from probe_resume.graders.reset.layout import looks_like_test
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.repositories import resolve
from probe_resume.pipeline.environments.spec import GitSource

_REMOTE = re.compile(r"[^/]+:")  # git's own rule: a colon before any slash


@dataclass(frozen=True)
class FixCommit:
    source: str  # a URL or an absolute path
    git_dir: str
    commit: str
    parent: str

    @classmethod
    def find(cls, repo: str, name: str, cache: Path) -> "FixCommit":
        if _REMOTE.match(repo):
            source, git_dir = repo, str(resolve(GitSource(git=repo, commit=name), cache, refresh=True)[0])
        else:
            folder = Path(repo).expanduser()
            git_dir = _ask(Git(folder), "--absolute-git-dir") if folder.is_dir() else ""
            if not git_dir:
                raise InputError(f"{repo} is not a git repository.")
            source = _ask(Git(folder), "--show-toplevel") or git_dir
        commit, parent = (
            _ask(Git()(git_dir=git_dir), "--verify", "--end-of-options", f"{name}^{{commit}}{step}")
            for step in ("", "^")
        )
        if not commit:
            raise InputError(f"{repo} has no commit {name}.")
        if not parent:
            raise InputError(f"{name} has no parent in {repo}, so there is no state to start from.")
        return cls(source, git_dir, commit, parent)

    @property
    def message(self) -> str:
        return self._run("cat-file", "commit", self.commit).partition(b"\n\n")[2].decode(errors="replace")

    def split(self) -> tuple[list[str], list[str]]:
        """The paths of the fix, and those of the tests. A merge is compared with its first parent."""
        paths = self._paths("diff-tree", "-r", "-z", "--name-only", "--no-renames", self.parent, self.commit)
        return [x for x in paths if not looks_like_test(x)], list(filter(looks_like_test, paths))

    def patch(self, paths: list[str]) -> bytes:
        literal = [f":(literal){path}" for path in paths]
        return self._run("diff-tree", "--binary", "--no-renames", self.parent, self.commit, "--", *literal)

    def files(self) -> list[str]:
        """Those that exist after the commit."""
        return self._paths("ls-tree", "-r", "-z", "--name-only", "--full-tree", self.commit)

    def text(self, path: str) -> str:
        """A file after the commit; empty where there is none."""
        try:
            return self._run("cat-file", "blob", f"{self.commit}:{path}").decode("utf-8-sig", "replace")
        except GitCommandError:
            return ""

    def _paths(self, *arguments: str) -> list[str]:
        return [os.fsdecode(path) for path in self._run(*arguments).split(b"\0") if path]

    def _run(self, command: str, *arguments: str) -> bytes:
        """Only plumbing is run, since the user's settings do not shape what it prints."""
        run = getattr(Git(self.git_dir)(git_dir=self.git_dir), command)
        return bytes(run(*arguments, stdout_as_string=False, strip_newline_in_stdout=False))


def _ask(git: Git, *arguments: str) -> str:
    return str(git.rev_parse("--quiet", *arguments, with_exceptions=False))
