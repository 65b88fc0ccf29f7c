"""A row's test command or `eval_script`, as the steps that the grader runs."""

import re
import secrets
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import filterfalse, takewhile
from pathlib import Path

from probe_resume.pipeline.sandbox.interface import Entry, Snapshot

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
# Nothing can be fetched, so pip builds with what is installed. It reads the isolation variable backwards.
_OFFLINE_PIP = {
    "PIP_NO_INDEX": 1,
    "PIP_NO_BUILD_ISOLATION": 0,
    "PIP_NO_DEPS": 1,
    "PIP_RETRIES": 0,
    "PIP_DISABLE_PIP_VERSION_CHECK": 1,
}
_AFTER_INSTALL = (
    f"unset SETUPTOOLS_SCM_PRETEND_VERSION {' '.join(_OFFLINE_PIP)}; "
    "if grep -qs '^# for the reinstall' ~/.pydistutils.cfg; then rm ~/.pydistutils.cfg; fi"
)
_SECONDS_TO_FIND_VERSION = 600
_APPLIES_TESTS = re.compile(r"(?ms)^git apply [^\n]*<<-? ?(['\"]?)(\w+)\1[^\n]*\n.*?^\2$\n?")
# These show the candidate or reset tests by its own .git. The grader has put the hidden tests in already.
_USES_GIT = re.compile(r"git (?:-c \S+ )?(?:status|show|diff|checkout [0-9a-f]{7,})\b(?:(?!&&|;).)*")
_INSTALLS = re.compile(r"(?<!\S)(?:(?:\S*python[\d.]* -m )?\S*pip3? install|\S*python[\d.]* setup\.py)\b")
_INTERPRETER = re.compile(r"(?<![\w./$}-])[\w./-]*/bin/(?:python[\d.]*|pytest|activate)\b")
# Where a command may turn to a Python that is not on the PATH.
_USUAL_HOMES = (".venv", "venv", ".tox/*", "/opt/*", "/opt/*/envs/*", "~/*/envs/*", "~/.pyenv/versions/*")
_BEFORE_PROGRAM = re.compile(r"\w+=.*|-.*|\.|(?:.*/)?(?:python[\d.]*|bash|sh|node|ruby|php|source|exec|env)")


@dataclass(frozen=True)
class Script:
    setup: tuple[str, ...]  # lines that need no hidden test
    tests: str

    @classmethod
    def from_eval_script(cls, text: str, hidden: Collection[str]) -> "Script":
        """`hidden` holds the hidden files, by their paths in the repository."""
        applies = _APPLIES_TESTS.search(text)
        before, after = (text[: applies.start()], text[applies.end() :]) if applies else ("", text)
        offline = " ".join(f"{name}={value}" for name, value in _OFFLINE_PIP.items())
        tests = []
        for line in _steps(_APPLIES_TESTS.sub("", after), hidden):
            if START in line:
                tests.append(_AFTER_INSTALL)
            tests += ["__status=$?", line, 'trap "exit $__status" EXIT'] if END in line else [line]
        return cls((f"export {offline}", *_steps(before, hidden)), "\n".join(tests))

    @property
    def installs(self) -> bool:
        return any(map(_INSTALLS.search, self.setup))

    @property
    def interpreters(self) -> list[str]:
        """Bash words for the Pythons that the tests might use, besides those on the PATH."""
        return [*_INTERPRETER.findall(self.tests), *(f"{home}/bin/python" for home in _USUAL_HOMES)]

    @property
    def programs(self) -> set[str]:
        """Words that may name a script in the repository which starts the tests."""
        commands = re.split(r"[;&|()\n]", self.tests)
        firsts = (next(filterfalse(_BEFORE_PROGRAM.fullmatch, command.split()), "") for command in commands)
        words = {word.strip("'\"").removeprefix("./") for word in firsts if word}
        return words | {f"{word}.py" for word in words}

    def keeping_version(self, initial: Snapshot) -> "Script":
        """Offline, a build lacks tools such as setuptools-scm, and would install the project as 0.0.0."""
        before = tuple(takewhile(lambda line: not _INSTALLS.search(line), self.setup))
        if before == self.setup:
            return self
        program = Path(__file__).with_name("keep_version.py").read_text(encoding="utf-8")
        probe = "\n".join([*before, f"python -c {shlex.quote(program)} >/tmp/keep-version"])
        with initial.fork({"/tmp/probe.sh": Entry(probe.encode())}) as sandbox:
            sandbox.shell.run("/bin/bash /tmp/probe.sh", _SECONDS_TO_FIND_VERSION)
            lines = [entry.data.decode(errors="replace") for _, entry in sandbox.read(["/tmp/keep-version"])]
        return replace(self, setup=(*before, *lines, *self.setup[len(before) :]))

    def without_install(self) -> "Script":
        return Script(tuple(_INSTALLS.sub(r": \g<0>", line) for line in self.setup), self.tests)

    def setup_text(self) -> str:
        return "".join(f"{line}\n" for line in self.setup)

    def text(self, before_tests: str) -> str:
        """A bash script that exits with the tests' status."""
        return f"{self.setup_text()}{before_tests}\n{self.tests}\n"

    def test_output(self, log: str) -> str:
        if START not in self.tests:
            return log
        output = log.partition(START)[2] or log
        return output.rpartition(END)[0] or output


@dataclass(frozen=True)
class Alarm:
    """Ends a script whose tests hang. A candidate that silences it meets the whole run's limit instead."""

    seconds: float | None
    results: str | None  # where the runner announces its plan, just before the first test. None: start now
    mark: str = field(default_factory=lambda: f"error: the tests were stopped ({secrets.token_hex(4)})")

    @property
    def script(self) -> str:
        if self.seconds is None:
            return ""
        began = f"grep -qs \"'plan'\" {self.results}" if self.results else "true"
        ring = f"sleep {self.seconds:g} && echo '{self.mark}' && kill -KILL $$"
        return f"( (set +ex; until {began}; do sleep 0.5 || exit; done; {ring}) & ) 2>/dev/null\n"

    def rang_after(self, output: str) -> float:
        return self.seconds if self.seconds and self.mark in output else 0


def _steps(text: str, hidden: Collection[str]) -> list[str]:
    def resets_tests(line: str) -> bool:
        removes = line.startswith(("rm -f ", "git checkout ", "git restore ")) and any(
            name in line for name in hidden
        )
        return removes or bool(_USES_GIT.fullmatch(line))

    return [line for line in text.split("\n") if not resets_tests(line)]
