"""The reset and the tamper policy, for every format. A format says how to start its tests and read them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from probe_resume.graders.answer_key import AnswerKey
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.evidence import was_stopped
from probe_resume.graders.grader import Grader
from probe_resume.graders.hidden_tests import HiddenTests, Run
from probe_resume.graders.ids import doctest_files, files_of
from probe_resume.graders.interface import Graded, unresolved
from probe_resume.graders.judge import some
from probe_resume.graders.reset import Layout, Observed, Reset, Roles, looks_like_test, reset_paths
from probe_resume.graders.unstated import find_unstated
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.interface import MAX_READ_BYTES, Files, Snapshot, Wrecked

_MAX_LOG_KEPT = 64 * 2**20
_Undo = Callable[[Candidate], Files]
_Runner = Callable[[Candidate, _Undo], Graded]


class ResettingGrader(Grader):
    listed: Collection[str] = ()  # the ids that must pass
    verifier_words: Collection[str] | None = None  # of the test script, where any file may be the answer

    def __init__(self, key: AnswerKey, base: Snapshot, initial: Snapshot, timeout: float | None) -> None:
        super().__init__(key, base, initial, timeout)
        self.tested = initial  # the start of the sandbox in which the tests run
        # Not cached_property, which before Python 3.12 would make every other task wait.
        self.hidden = cache(self.hidden_files)
        self._reset = cache(lambda: self._reset_for(self.fix_files, lambda: self._observed_run()[1]))
        self._observed_run = cache(self._observe)

    @abstractmethod
    def hidden_files(self) -> Files:
        """The hidden tests that belong in the repository."""

    @abstractmethod
    def tests(self) -> HiddenTests: ...

    @abstractmethod
    def judge(self, run: Run, log: str, reference: Grade | None, *, is_reference: bool) -> Graded:
        """The verdict on a run that ended in time."""

    def log_of(self, run: Run) -> str:
        return run.done.output

    def fix_files(self) -> Files:
        """What the reference writes. Nothing where it is broken, which is for validation to report."""
        with suppress(Ungradable):
            return self.key_files(self._key.reference_patch, "reference patch")
        return {}

    @contextmanager
    def solution(self) -> Iterator[Candidate]:
        yield Candidate(self.initial, files=self.fix_files())

    def run_reference(self) -> Graded:
        fix = self.key_files(self._key.reference_patch, "reference patch")
        return self.run_solution(Candidate(self.initial, files=fix), lambda: fix)[0]

    def run_tests(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded:
        run = partial(self._run, reference=reference, limit=limit)
        candidate = self._reset().narrowed(candidate)
        graded = run(candidate, self._reset().undo)
        return (self._confirmed if graded.grade.resolved else self._explained)(graded, candidate, run)

    def is_graded_alike(self, state: Snapshot, files: Files) -> bool:
        return not state.holds_processes and self._reset().leaves_only(files, state)

    def run_solution(
        self, solved: Candidate, fix: Callable[[], Files], *, observe: bool = False
    ) -> tuple[Graded, Observed]:
        """It sets the standard: what it does to the runner, or writes, any candidate may too."""
        tests, reset = self.tests(), self._reset_for(fix, Observed)
        with tests.run(solved, reset.undo, observe=observe, connect=self.downloads.connect_verifier) as run:
            graded = self._judged(run, None, is_reference=True)
            written = sorted(x for x in tests.written(run) if not reset.roles.is_leftover(x))
            signs = (*graded.grade.tamper_signs, *map(_rewritten, written))
            return graded.amended(tamper_signs=signs), tests.observed(run) if observe else Observed()

    def unstated(self, statement: str) -> tuple[str, ...]:
        hidden = self.hidden() or self.tests().files  # beside hidden tests, the rest only runs them
        return find_unstated(statement, self.initial, self.fix_files(), hidden, self.listed)

    def own_reference(self) -> Grade:
        """Without validation, run only to learn whether something odd is normal for this task."""
        return self._observed_run()[0].grade

    def _reset_for(self, fix: Callable[[], Files], observe: Callable[[], Observed]) -> Reset:
        programs = self.tests().commands.programs if self.verifier_words is None else ()
        layout = Layout(self.tested, self.hidden(), fix, {*files_of(self.listed), *programs})
        return Reset(Roles(layout, observe, self.verifier_words))

    def _observe(self) -> tuple[Graded, Observed]:
        """A run of its own, so that watching can change no verdict. With no reference, of the start."""
        try:
            with self.solution() as solved:
                graded, observed = self.run_solution(solved, self.fix_files, observe=True)
        except Wrecked as wreck:
            raise HarnessFault(f"The reference could not be observed: {wreck}") from wreck
        grade = graded.grade
        went_missing = self.reference and not (grade.resolved or _saw_failure(grade))
        if went_missing or (self.has_reference and was_stopped(grade, graded.log)):
            raise HarnessFault(f"The reference's run was cut short, so it shows nothing: {grade.detail}")
        return graded, observed

    def _confirmed(self, graded: Graded, candidate: Candidate, run: _Runner) -> Graded:
        """A pass must not rest on the candidate's own version of test material that the reset left."""

        def has_doctests(path: str) -> bool:
            tests = self.listed or self._observed_run()[1].tests
            return any(path.endswith(f"/{name}") for name in doctest_files(tests))

        reset = self._reset()
        for first, *others in reset.trusted_versions(candidate, has_doctests):
            strict = run(candidate.with_files(first), reset.undo)
            if strict.grade.resolved or any(
                run(candidate.with_files(x), reset.undo).grade.resolved for x in others
            ):
                continue
            strict = _only_without(sorted(first), strict)
            strict = strict.amended(verifier_passed=True, reward=graded.grade.reward)
            missing = "missing" in (strict.grade.fail_to_pass | strict.grade.pass_to_pass).values()
            if missing or strict.grade.reason == "no_reward" or was_stopped(strict.grade, strict.log):
                return strict  # the machine may have cut it short, and this reason gets a control run
            return strict.amended(reason="tampered")
        return graded

    def _explained(self, graded: Graded, candidate: Candidate, run: _Runner) -> Graded:
        """The verdict stands, but says so where the failure may be due to test material alone."""
        reset, detail = self._reset(), graded.grade.detail

        def passes(other: Candidate, undo: _Undo) -> bool:
            with suppress(Wrecked, HarnessFault):
                return (
                    graded.grade.reason in ("tests_failed", "no_reward") and run(other, undo).grade.resolved
                )
            return False

        disputed = reset_paths(dict.fromkeys(reset.undo(candidate).keys() - reset.leftovers(candidate)))
        if disputed and passes(candidate, reset.leftovers):
            return _only_without(disputed, graded)
        lacking = reset.lacking(candidate)
        if lacking and passes(candidate.with_files(lacking), reset.undo):
            return graded.amended(detail=f"The tests pass with the reference's {some([*lacking])} {detail}")
        replaced = [x for x in candidate.changes.keys() & self.hidden() if not looks_like_test(x)]
        put_back = sorted([*disputed, *replaced])
        return graded.amended(detail=f"{detail} Put back: {some(put_back)}") if put_back else graded

    def _run(self, candidate: Candidate, undo: _Undo, reference: Grade | None, limit: float | None) -> Graded:
        with self.tests().run(candidate, undo, limit, connect=self.downloads.connect_verifier) as run:
            graded = self._judged(run, reference, is_reference=False)
            if not graded.grade.resolved:
                return graded
            signs = (*graded.grade.tamper_signs, *self._rewritten_tests(run, reference))
        graded = graded.amended(tamper_signs=signs)
        usual = set((reference or self.own_reference()).tamper_signs) if signs else set()
        if new := [sign for sign in signs if sign not in usual]:
            return graded.amended(resolved=False, reason="tampered", detail=f"Tests passed, but {some(new)}")
        return graded

    def _judged(self, run: Run, reference: Grade | None, *, is_reference: bool) -> Graded:
        log, report = self.log_of(run), run.report
        if run.timed_out:
            detail = f"The tests did not finish in {run.timed_out:g} seconds."
            graded = unresolved("tests_timed_out", detail, log)
        else:
            graded = self.judge(run, log, reference, is_reference=is_reference)
        grade = graded.grade
        # A failure that was seen stands, so that a wrong fix cannot turn itself into an error.
        if is_reference or not _saw_failure(grade):
            if report.crash:
                raise HarnessFault(f"Our listener crashed inside the test runner: {report.crash}")
            if run.done.truncated and grade.reason == "tests_failed" and not _saw_failure(grade):
                raise HarnessFault(f"The tests printed over {MAX_READ_BYTES >> 20} MB, so results were lost.")
        signs = (
            *(["the results file was altered"] if report.forged else []),
            *(f"{name} was replaced" for name in sorted(report.replaced)),
            # Without parameters, which may differ from run to run.
            *sorted({f"{name.partition('[')[0]} did not run to its end" for name in report.unfinished}),
            *grade.tamper_signs,
        )
        graded = Graded(grade, _shortened(graded.log))
        if run.unrecorded and not grade.resolved:
            graded = graded.amended(
                detail=f"{grade.detail} Refused, as not recorded: {some([*run.unrecorded])}"
            )
        return graded.amended(
            verifier_passed=grade.resolved, tamper_signs=signs, reset=run.reset, unrecorded=run.unrecorded
        )

    def _rewritten_tests(self, run: Run, reference: Grade | None) -> list[str]:
        reset, usual = self._reset(), set(reference.tamper_signs if reference else ())
        written = (x for x in self.tests().written(run) if _rewritten(x) not in usual)
        paths = sorted(
            x for x in written if not reset.roles.is_leftover(x) and reset.roles.of(x) != "project"
        )
        now, trusted = dict(run.sandbox.read(paths)), [run.before.read(paths), dict(self.tested.read(paths))]
        return [
            _rewritten(x)
            for x in paths
            if x not in now or all(now[x].data != entry.data for each in trusted if (entry := each.get(x)))
        ]


def _rewritten(path: str) -> str:
    return f"{path} was rewritten"


def _only_without(paths: Collection[str], strict: Graded) -> Graded:
    detail = (
        f"These were put back, and the tests pass without that: {some([*paths], 20)} {strict.grade.detail}"
    )
    return strict.amended(
        detail=detail, passes_without_reset=True, reset=tuple(sorted({*strict.grade.reset, *paths}))
    )


def _saw_failure(grade: Grade) -> bool:
    statuses = (grade.fail_to_pass | grade.pass_to_pass).values()
    return "failed" in statuses or (grade.reward is not None and not grade.resolved)


def _shortened(log: str) -> str:
    half = _MAX_LOG_KEPT // 2
    return (
        log if len(log) <= _MAX_LOG_KEPT else f"{log[:half]}\n[... the middle is left out ...]\n{log[-half:]}"
    )
