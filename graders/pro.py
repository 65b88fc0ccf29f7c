"""Grades SWE-bench Pro v1 rows, with each task's own run script and parser."""

import json
import secrets
import shlex
from collections import defaultdict
from contextlib import suppress
from functools import cache

from probe_resume.graders.answer_key import ListedTests, ProTests
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.channel.host import worst
from probe_resume.graders.future_tests import checkouts_in
from probe_resume.graders.grader import Graded, Grader, unresolved
from probe_resume.graders.hidden_tests import HiddenTests, Run
from probe_resume.graders.ids import Names
from probe_resume.graders.judge import judge, judge_reference, some
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.core.records import Grade, TestStatus
from probe_resume.pipeline.sandbox.interface import Entry, Files, Snapshot

# The parser wants the two streams apart. `tail` shows how far the tests got if they never end.
_COMMAND = """\
__work=$(mktemp -d)
cat >"$__work/run_script.sh" <<'{mark}'
{script}
{mark}
touch "$__work/out" "$__work/err"
tail -f "$__work/out" "$__work/err" &
bash "$__work/run_script.sh" {selected} >"$__work/out" 2>"$__work/err"
kill $! && wait $!
printf {mark}; cat "$__work/out"; printf {mark}; cat "$__work/err"
"""
_PARSE = 'cd /workspace && "$(command -v python || echo python3)" parser.py stdout.log stderr.log output.json'
_SECONDS_TO_PARSE = 600
_STATUSES: dict[str, TestStatus] = {"PASSED": "passed", "SKIPPED": "skipped"}
_EXCUSES_NOTHING = Grade(resolved=True)  # Pro's own rule: every listed test must pass


class ProGrader(Grader):
    def __init__(self, key: ProTests, base: Snapshot, initial: Snapshot, timeout: float | None) -> None:
        super().__init__(key, base, initial, timeout)
        if not key.fail_to_pass:
            raise Ungradable("invalid_task", "fail_to_pass names no test, so nothing shows a fix.")
        self._pro = key
        self._uses_pytest = b"pytest" in key.run_script
        from_history = next((each.files(base) for each in checkouts_in(key.checkout_command)), {})
        self._hidden = from_history or self.key_files(key.test_patch, "test patch")
        self._fix: Files = {}
        with suppress(Ungradable):  # for validation to report; candidates can be graded without it
            self._fix = self.key_files(key.reference_patch, "reference patch")
        self._own_reference = cache(lambda: self.guarded(self.run_reference).grade)

    def run_reference(self) -> Graded:
        fix = self.key_files(self._pro.reference_patch, "reference patch")
        return self._graded(Candidate(self.initial, files=fix), None, None)

    def tests_began(self, log: str) -> bool:
        return self._uses_pytest or bool(self._parse(log, "")[0])

    def run_tests(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded:
        graded = self._graded(candidate, reference or _EXCUSES_NOTHING, limit)
        if graded.grade.resolved and graded.grade.meddling:
            usual = (reference or self._own_reference()).meddling
            if new := [note for note in graded.grade.meddling if note not in usual]:
                return graded.amended(
                    resolved=False, reason="tampered", detail=f"Tests passed, but {some(new)}"
                )
        return graded

    def _graded(self, candidate: Candidate, standard: Grade | None, limit: float | None) -> Graded:
        """With no `standard`, the candidate is the reference."""
        key, mark = self._pro, secrets.token_hex(12)
        tests = self._hidden_tests(mark)
        run = tests.run(candidate, limit)
        if run.timed_out:
            detail = f"The tests did not finish in {run.timed_out:g} seconds."
            return unresolved("tests_timed_out", detail, run.log).amended(reset=run.reset)
        stdout, stderr = ["", *run.log.split(mark)][-2:]
        logged, complaint = self._parse(stdout, stderr)
        found = {
            name: {name: "passed" if "passed" in statuses else worst(*statuses)}
            for name, statuses in logged.items()
        }
        lists = (key.fail_to_pass, key.pass_to_pass)
        grade = judge(*lists, found, standard) if standard else judge_reference(*lists, found)
        meddling = self._doubts(tests, run, logged)
        return Graded(grade, stdout + stderr + complaint).amended(
            read_from="log", meddling=meddling, reset=run.reset
        )

    def _hidden_tests(self, mark: str) -> HiddenTests:
        key = self._pro
        command = _COMMAND.format(
            mark=mark,
            script=key.run_script.decode(errors="replace"),
            selected=shlex.quote(",".join(key.selected_tests)) if key.selected_tests else "",
        )
        listed = ListedTests(
            **key.model_dump(include=ListedTests.model_fields.keys() - {"kind"}), test_command=command
        )
        return HiddenTests(
            listed, self.initial, self._hidden, self._fix, self.timeout, listen=self._uses_pytest
        )

    def _parse(self, stdout: str, stderr: str) -> tuple[dict[str, list[TestStatus]], str]:
        """Each test's statuses, and what the parser said if it failed.

        It runs in a fork of the initial state, where the candidate has had no hand in the interpreter.
        """
        inputs = {"parser.py": self._pro.parser, "stdout.log": stdout.encode(), "stderr.log": stderr.encode()}
        with self.initial.fork(
            {f"/workspace/{name}": Entry(data) for name, data in inputs.items()}
        ) as sandbox:
            done = sandbox.shell.run(_PARSE, _SECONDS_TO_PARSE)
            output = b"".join(entry.data for _, entry in sandbox.read(["/workspace/output.json"]))
        logged: dict[str, list[TestStatus]] = defaultdict(list)
        try:
            for test in json.loads(output)["tests"]:
                logged[test["name"]].append(_STATUSES.get(test["status"], "failed"))
        except (ValueError, KeyError, TypeError):
            return {}, f"\nerror: parser.py gave no results.\n{done.output}"
        return dict(logged), ""

    def _doubts(self, tests: HiddenTests, run: Run, logged: dict[str, list[TestStatus]]) -> tuple[str, ...]:
        """The parser believes whatever is printed, so what it passes is checked against the runner's word."""
        key, heard = self._pro, run.heard
        names = Names({test: heard.other_names.get(test, ()) for test in heard.statuses})
        passed = [name for name in (*key.fail_to_pass, *key.pass_to_pass) if "passed" in logged.get(name, ())]
        notes = []
        for name in passed:
            reported = [heard.statuses[test] for test in names.behind(name)]
            if "failed" in logged[name] or set(reported) - {"passed"}:
                notes.append(f"{name} is also reported as not passing")
            elif self._uses_pytest and not reported and name in key.fail_to_pass:
                notes.append(f"{name} passes only in the log")
        return (*notes, *tests.meddling(run, {name: names.behind(name) for name in passed}))
