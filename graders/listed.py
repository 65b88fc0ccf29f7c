"""Grades rows that list their tests as FAIL_TO_PASS and PASS_TO_PASS."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from probe_resume.graders.answer_key import ListedTests
from probe_resume.graders.candidate import Candidate, stack
from probe_resume.graders.channel.host import Heard
from probe_resume.graders.grader import Graded, Grader, unresolved
from probe_resume.graders.hidden_tests import HiddenTests, Run
from probe_resume.graders.ids import Names, is_in_group, real_ids
from probe_resume.graders.judge import judge, judge_reference, some
from probe_resume.graders.logs import read_log, require_reader
from probe_resume.graders.logs.readers import READERS
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.core.records import Grade, TestStatus
from probe_resume.pipeline.sandbox.interface import Snapshot

IN_THE_LOG = "(a line of the log)"  # stands behind an id that is no test of the runner's
_PYTHON_READERS = ("pytest_output", "unittest_output", "sympy_output")


@dataclass(frozen=True)
class _Findings:
    """What one run says of the listed ids."""

    reported: dict[str, dict[str, TestStatus]]  # by the runner
    skipped_whole: dict[str, dict[str, TestStatus]]  # with their file or class, so never named
    logged: dict[str, TestStatus]  # of the ids that the runner does not know
    meddling: tuple[str, ...]


class ListedGrader(Grader):
    def __init__(self, key: ListedTests, base: Snapshot, initial: Snapshot, timeout: float | None) -> None:
        super().__init__(key, base, initial, timeout)
        self._listed = key
        self._targets, self._kept = real_ids(key.fail_to_pass), real_ids(key.pass_to_pass)
        if not self._targets:
            raise Ungradable("invalid_task", "FAIL_TO_PASS names no test, so nothing shows a fix.")
        if not (key.test_command or key.eval_script):
            raise Ungradable("invalid_task", "The row has no test command.")
        self._parser = key.log_parser or _likely_parser(key.test_command or key.eval_script or "")
        require_reader(self._parser)
        reader = READERS.get(self._parser)
        self._in_python = bool(reader and reader.__module__.endswith(_PYTHON_READERS))

    @cached_property
    def _hidden_tests(self) -> HiddenTests:
        key = self._listed
        try:
            fix = self.key_files(key.reference_patch, "reference patch")
        except Ungradable:  # for validation to report; candidates can be graded without it
            fix = {}
        hidden = self.key_files(key.test_patch, "test patch")
        return HiddenTests(key, self.initial, hidden, fix, self.timeout, listen=self._in_python)

    def run_reference(self) -> Graded:
        fix = self.key_files(self._listed.reference_patch, "reference patch")
        return self._graded_reference(Candidate(self.initial, files=fix))

    def tests_began(self, log: str) -> bool:
        return self._in_python or bool(read_log(self._parser, log))

    def run_tests(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded:
        """A pass must not rest on the candidate's own version of a test, where the reset had to leave it."""
        graded = self._run_once(candidate, reference, limit)
        versions = self._hidden_tests.stand_ins(candidate) if graded.grade.resolved else []
        others = (replace(candidate, files=stack(candidate.files, files)) for files in versions)
        if not versions or any(self._run_once(other, reference, limit).grade.resolved for other in others):
            return graded
        detail = f"Tests passed, but only with the candidate's own version of {some(sorted(versions[0]))}"
        return graded.amended(resolved=False, reason="tampered", detail=detail)

    def _run_once(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded:
        run = self._hidden_tests.run(candidate, limit)
        if run.timed_out:
            return self._timed_out(run)
        findings = self._findings(run)
        reported = findings.reported | (findings.skipped_whole if reference else {})
        # The best that could be said for the candidate. If even that fails, nothing else matters.
        grade = judge(self._targets, self._kept, self._logged(findings) | reported, reference)
        standard = reference
        if self._in_python and (findings.logged or findings.meddling):
            if grade.resolved and not standard:
                standard = self._own_reference
            from_log = {
                listed: tests
                for listed, tests in self._logged(findings).items()
                if standard and IN_THE_LOG in standard.behind.get(listed, {})
            }
            grade = judge(self._targets, self._kept, from_log | reported, reference)
        graded = self._graded(grade, run, findings)
        new = [note for note in findings.meddling if standard and note not in standard.meddling]
        if grade.resolved and new:
            return graded.amended(resolved=False, reason="tampered", detail=f"Tests passed, but {some(new)}")
        return graded

    @cached_property
    def _own_reference(self) -> Grade:
        """Without validation, run only to learn whether something odd is normal for this task."""
        return self.guarded(self.run_reference).grade

    def _graded_reference(self, candidate: Candidate) -> Graded:
        run = self._hidden_tests.run(candidate)
        if run.timed_out:
            return self._timed_out(run)
        # A file that the tests write anyway may come out differently with another honest fix.
        findings = self._findings(replace(run, touched=dict.fromkeys(run.touched, True)))
        found = self._logged(findings) | findings.skipped_whole | findings.reported
        return self._graded(judge_reference(self._targets, self._kept, found), run, findings)

    def _timed_out(self, run: Run) -> Graded:
        detail = f"The tests did not finish in {run.timed_out:g} seconds."
        return unresolved("tests_timed_out", detail, run.log).amended(reset=run.reset)

    def _graded(self, grade: Grade, run: Run, findings: _Findings) -> Graded:
        logged = not self._in_python or any(IN_THE_LOG in grade.behind.get(x, {}) for x in self._targets)
        source = "log" if logged else "runner"
        return Graded(grade, run.log).amended(read_from=source, meddling=findings.meddling, reset=run.reset)

    def _logged(self, findings: _Findings) -> dict[str, dict[str, TestStatus]]:
        return {x: {IN_THE_LOG if self._in_python else x: status} for x, status in findings.logged.items()}

    def _findings(self, run: Run) -> _Findings:
        heard, listed = run.heard, [*self._targets, *self._kept]
        names = Names({test: heard.other_names.get(test, ()) for test in heard.statuses})
        reported = {x: tests for x in listed if (tests := _statuses(heard, names.behind(x)))}
        unknown = [x for x in listed if x not in reported]
        skipped: dict[str, dict[str, TestStatus]] = {
            x: {x: "skipped"} for x in unknown if any(is_in_group(x, group) for group in heard.skipped_groups)
        }
        meddling = self._hidden_tests.meddling(run, reported)
        return _Findings(reported, skipped, self._read_log(run, unknown), meddling)

    def _read_log(self, run: Run, listed: list[str]) -> dict[str, TestStatus]:
        statuses = read_log(self._parser, run.test_output) if listed else {}
        if self._listed.eval_type == "fail_only" and (statuses or run.exit_code == 0):
            return {x: statuses.get(x, "passed") for x in listed}  # these runners name only what fails
        return {x: statuses[x] for x in listed if x in statuses}


def _statuses(heard: Heard, tests: list[str]) -> dict[str, TestStatus]:
    def status(test: str) -> TestStatus:
        skipped = heard.statuses[test] == "missing" and any(
            is_in_group(test, x) for x in heard.skipped_groups
        )
        return "skipped" if skipped else heard.statuses[test]

    return {test: status(test) for test in tests}


def _likely_parser(command: str) -> str:
    unittest = re.search(r"-m unittest|runtests\.py|manage\.py", command)
    return "parse_log_unittest" if unittest else "parse_log_pytest"
