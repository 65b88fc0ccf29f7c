"""One run of a row's hidden tests: reset the candidate, put the tests in, run them and listen."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from posixpath import basename, join, normpath

from probe_resume.graders.answer_key import ListedTests
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.channel.host import Channel, Heard
from probe_resume.graders.ids import doctest_files, files_of
from probe_resume.graders.reset import Reset, reset_paths
from probe_resume.graders.script import Alarm, Script
from probe_resume.pipeline.sandbox.interface import CommandResult, Entry, Files, Sandbox, Snapshot

MAX_LOG_BYTES = 64 * 2**20
_MAX_NAMED = 20
_PACKAGING = ("setup.py", "setup.cfg", "pyproject.toml")
# The reset empties /tmp. A temp folder elsewhere may hold what the agent left.
_FRESH_TEMP = "if [[ ${TMPDIR:-/tmp} != /tmp ]]; then export TMPDIR=/tmp; fi\n"


@dataclass(frozen=True)
class Run:
    log: str
    reset: tuple[str, ...]
    timed_out: float  # the limit that it ran past, or 0
    exit_code: int = 0
    test_output: str = ""  # the log without the set-up
    heard: Heard = field(default_factory=Heard)
    # Tests and fixtures that were written or removed, and whether they differed afterwards.
    touched: Mapping[str, bool] = field(default_factory=dict)


class HiddenTests:
    def __init__(
        self, key: ListedTests, initial: Snapshot, hidden: Files, fix: Files, timeout: float, *, listen: bool
    ) -> None:
        """`fix` is what the reference patch writes. With `listen`, Python runners report to us."""
        self._initial, self._hidden, self._fix, self._timeout = initial, hidden, fix, timeout
        self._listen = listen
        self._listed = (*key.fail_to_pass, *key.pass_to_pass)
        names = [path.removeprefix(f"{initial.workdir}/") for path in hidden]
        if key.test_command:
            self._script = Script((), key.test_command)
        else:
            self._script = Script.from_eval_script(key.eval_script or "", names)

    @cached_property
    def _reset(self) -> Reset:
        return Reset(self._initial, self._hidden, self._fix, files_of(self._listed), self._script.programs)

    def run(self, candidate: Candidate, limit: float | None = None) -> Run:
        """`limit` counts from the first test, or from the test command where no runner reports to us."""
        undo = self._reset.undo(candidate)
        if not (self._script.installs and any(basename(path) in _PACKAGING for path in candidate.changes)):
            return self._run(candidate, undo, self._script, "", reset_paths(undo), limit)
        # The install step will run the candidate's own build code, so what that leaves is reset in turn.
        path = f"{Channel().folder}.sh"
        with candidate.fork(undo, {path: Entry(self._script.setup_text().encode())}) as sandbox:
            done = self._bash(sandbox, path)
            if done.timed_out:
                return Run(done.output, reset_paths(undo), timed_out=self._timeout)
            state = sandbox.snapshot()
        with state:
            installed = Candidate(self._initial, state)
            again = {x: entry for x, entry in self._reset.undo(installed).items() if "__editable__" not in x}
            script = self._script.without_install()
            return self._run(installed, again, script, done.output, reset_paths({**undo, **again}), limit)

    def stand_ins(self, candidate: Candidate) -> list[Files]:
        return self._reset.stand_ins(candidate, doctest_files(self._listed))

    def meddling(self, run: Run, behind: Mapping[str, Collection[str]]) -> tuple[str, ...]:
        """Causes to doubt the tests behind the listed ids. They count unless the reference shows them too."""
        heard = run.heard
        is_test = cache(lambda file: self._reset.is_test(join(self._initial.workdir, file)))

        def is_foreign(test: str) -> bool:
            files = heard.files.get(test, [])
            return bool(files) and not any(map(is_test, files))

        unfinished = [name for name, tests in behind.items() if not heard.unfinished.isdisjoint(tests)]
        foreign = [name for name, tests in behind.items() if any(map(is_foreign, tests))]
        return (
            *(["the results file was altered"] if heard.forged else []),
            *(f"{name} was replaced" for name in sorted(heard.replaced)),
            *(f"{path} was rewritten" for path, differs in run.touched.items() if differs),
            *(f"{name} did not run to its end" for name in _each_or_many(unfinished)),
            *(f"{name} ran code from no test file" for name in _each_or_many(foreign)),
        )

    def _run(
        self,
        candidate: Candidate,
        undo: Files,
        script: Script,
        log: str,
        reset: tuple[str, ...],
        limit: float | None,
    ) -> Run:
        channel = Channel()
        path, stamp = f"{channel.folder}/run.sh", f"{channel.folder}/started"
        opening = channel.install_script(script.interpreters) if self._listen else ""
        listing = f"{self._find_tests if self._listen else ':'} -print >{stamp} 2>/dev/null || :"
        alarm = Alarm(limit, f"{channel.folder}/results" if self._listen else None)
        own = {path: Entry(script.text(f"{_FRESH_TEMP}{opening}{alarm.script}{listing}").encode())}
        with candidate.fork(undo, self._hidden, channel.files() if self._listen else {}, own) as sandbox:
            done = self._bash(sandbox, path)
            timed_out = self._timeout if done.timed_out else alarm.rang_after(done.output)
            run = Run(log + done.output, reset, timed_out, done.exit_code, script.test_output(done.output))
            if timed_out or not self._listen:
                return run
            return replace(run, heard=channel.read(sandbox), touched=self._touched(sandbox, stamp))

    @cached_property
    def _find_tests(self) -> str:
        places = shlex.join(sorted({*self._reset.test_folders, *self._hidden})) or "/dev/null"
        return f"find {places} -name __pycache__ -prune -o -type f"

    def _touched(self, sandbox: Sandbox, stamp: str) -> dict[str, bool]:
        """`stamp` lists the tests and fixtures, and was written just before the run."""
        gone = f'while IFS= read -r file; do [ -f "$file" ] || printf "%s\\n" "$file"; done <{stamp}'
        find = f"{self._find_tests} -cnewer {stamp} -print 2>/dev/null; {gone}"
        lines = sandbox.shell.run(find, self._timeout, 2**20).output.split("\n")
        touched = {normpath(line) for line in lines if line.startswith("/")} - self._fix.keys()
        put = dict(self._initial.read(touched)) | {x: self._hidden[x] for x in touched & self._hidden.keys()}
        now = {path: entry.data for path, entry in sandbox.read(sorted(put))}
        return {path: was.data != now.get(path) for path, was in sorted(put.items()) if was}

    def _bash(self, sandbox: Sandbox, path: str) -> CommandResult:
        return sandbox.shell.run(f"/bin/bash {path} </dev/null", self._timeout, MAX_LOG_BYTES)


def _each_or_many(names: list[str]) -> list[str]:
    """Under some runners, such as Django's parallel one, a note would hold for every test."""
    return names if len(names) <= _MAX_NAMED else ["many a test"]
