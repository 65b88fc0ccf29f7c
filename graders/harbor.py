"""Grades Harbor tasks: tests/test.sh writes a reward, and solution/solve.sh is the reference."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property

from probe_resume.graders import harbor_reset
from probe_resume.graders.answer_key import HarborVerifier
from probe_resume.graders.candidate import Candidate, stack
from probe_resume.graders.evidence import failed_download, network_line, telling_line
from probe_resume.graders.future_tests import checkouts_in
from probe_resume.graders.grader import Graded, Grader, unresolved
from probe_resume.graders.harbor_reward import LOGS, NoReward, read_reward
from probe_resume.graders.judge import some
from probe_resume.graders.reset import reset_paths
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.interface import Entry, Files, Sandbox, Snapshot, Wrecked

_TEST_LOG = f"{LOGS}/test-stdout.txt"
_SOLUTION_LOG = "/logs/agent/oracle.txt"
_MAX_LOG_BYTES = 16 * 2**20


class HarborGrader(Grader):
    def __init__(self, key: HarborVerifier, base: Snapshot, initial: Snapshot, timeout: float | None) -> None:
        super().__init__(key, base, initial, timeout)
        self._harbor = key
        scripts = b"\n".join(key.tests.get(name, b"") for name in ("test.sh", "config.json"))
        self._verifier_files = stack(
            *(each.git_objects(base) for each in set(checkouts_in(scripts.decode(errors="replace")))),
            {LOGS: None},  # with any reward that the agent left
            _folder("/tests", key.tests) | {_TEST_LOG: Entry()},
        )
        self._solution_files = cache(self._written_by_solution)
        self._own_reference = cache(lambda: self.guarded(self.run_reference))

    @cached_property
    def identity(self) -> str:
        """A task that is excluded for want of its processes is gradable on a backend that forks them."""
        return digest(super().identity, type(self.initial).__name__)

    @property
    def has_reference(self) -> bool:
        return "solve.sh" in self._harbor.solution

    def run_reference(self) -> Graded:
        if not self.has_reference:
            detail = "It has no solution/solve.sh to validate it with. To run it anyway, use --no-validate."
            raise Ungradable("invalid_task", detail)
        return self._graded_solution()

    def run_tests(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded:
        """There is no telling when a verifier's first test starts, so `limit` is not used."""
        graded = self._graded(candidate, harbor_reset.undo(self._harbor, candidate, self._solution_files))
        lost = candidate.state.lost_processes if candidate.state else ()
        if graded.grade.resolved:
            return graded
        if reference is None and graded.grade.reason == "no_reward":
            self._require_working_verifier()
        if not lost:
            return graded
        if reference is None and self.has_reference:
            self._own_reference()  # raises where the task cannot be solved without them
        return graded.amended(
            detail=f"{graded.grade.detail} These were running, but not in the fork: {some(lost)}"
        )

    def check_verifier(self) -> None:
        """Most verifiers that cannot download their tools write reward 0, whatever the answer."""
        start = self.guarded(lambda: self._graded(Candidate(self.initial), {}))
        if start.grade.resolved or not (line := failed_download(start.log)):
            return
        if not (self.has_reference and self._own_reference().grade.resolved):
            raise Ungradable("network", f"The verifier's own download fails. Log: {line}", start.log)

    def _graded(self, candidate: Candidate, undo: Files) -> Graded:
        with candidate.fork(undo, self._verifier_files) as sandbox:
            return self._verify(sandbox).amended(reset=reset_paths(undo))

    def _verify(self, sandbox: Sandbox) -> Graded:
        limit = self._harbor.timeout or self.timeout
        done = sandbox.shell.run(_command("/tests/test.sh", self._harbor.verifier_env, _TEST_LOG), limit)
        log = _log(sandbox, _TEST_LOG) + done.output
        if done.timed_out:
            return unresolved("tests_timed_out", f"The verifier did not finish in {limit:g} seconds.", log)
        try:
            reward = read_reward(sandbox)
        except NoReward as problem:
            return unresolved("no_reward", f"The verifier exited with {done.exit_code} and {problem}.", log)
        if reward < 1:
            return unresolved("tests_failed", f"The reward is {reward:g}.", log).amended(reward=reward)
        return Graded(Grade(resolved=True, reward=reward), log)

    def _graded_solution(self) -> Graded:
        with self._solved({}) as (sandbox, log):
            running, state = sandbox.processes(), sandbox.snapshot()
        with state:
            candidate = Candidate(self.initial, state)
            graded = self._graded(
                candidate, harbor_reset.undo(self._harbor, candidate, lambda: self._written(state))
            )
        if graded.grade.resolved:
            return graded
        if running and self._passes_without_a_fork():
            raise Ungradable("reference_fails", _for_want_of(running, forked=not state.lost_processes))
        graded = Graded(graded.grade, log + graded.log)
        if graded.grade.reason == "no_reward":
            _require_reward(graded, "the reference solution")
        return graded

    def _solved_state(self) -> Snapshot:
        with self._solved({}) as (sandbox, _):
            return sandbox.snapshot()

    def _passes_without_a_fork(self) -> bool:
        with self._solved(self._verifier_files) as (sandbox, _):
            return self._verify(sandbox).grade.resolved

    @contextmanager
    def _solved(self, more: Files) -> Iterator[tuple[Sandbox, str]]:
        """A sandbox in which the solution has run, and what it printed. Its exit status is ignored."""
        files = stack(more, _folder("/solution", self._harbor.solution) | {_SOLUTION_LOG: Entry()})
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | self._harbor.solution_env
        with self.initial.fork(files) as sandbox:
            done = sandbox.shell.run(_command("/solution/solve.sh", variables, _SOLUTION_LOG), self.timeout)
            stopped = f"error: solve.sh took over {self.timeout:g} seconds.\n" if done.timed_out else ""
            yield sandbox, _log(sandbox, _SOLUTION_LOG) + stopped

    def _written_by_solution(self) -> Files:
        if not self.has_reference:
            return {}
        try:
            with self._solved({}) as (sandbox, _), sandbox.snapshot() as state:
                return self._written(state)
        except Wrecked as wreck:
            raise Ungradable(
                "reference_fails", f"The reference solution wrecks its sandbox: {wreck}"
            ) from wreck

    def _written(self, state: Snapshot) -> Files:
        """With their content only where the reset looks at it, since a solution may write gigabytes."""
        changes = state.changes()
        inside = [
            path for path in changes if path.startswith(state.workdir) and self._harbor.fixes_repository
        ]
        return {**dict.fromkeys(changes), **dict(state.read(inside))}

    def _require_working_verifier(self) -> None:
        """A missing reward is the agent's doing only if a state that it never touched gets one."""
        if self.has_reference:
            _require_reward(self._own_reference(), "the reference solution")
        else:
            _require_reward(self._graded(Candidate(self.initial), {}), "the untouched start")


def _require_reward(graded: Graded, state: str) -> None:
    if graded.grade.reward is None:
        detail = f"There is no reward even for {state}. {graded.grade.detail}"
        offline = network_line(graded.log, ())
        line = offline or telling_line(graded.log, ())
        raise Ungradable(
            "network" if offline else "invalid_task", detail + (f" Log: {line}" if line else ""), graded.log
        )


def _folder(place: str, files: Mapping[str, bytes]) -> dict[str, Entry | None]:
    return {f"{place}/{name}": Entry(data, 0o755) for name, data in files.items()}


def _command(script: str, variables: Mapping[str, str], log: str) -> str:
    exports = "".join(f"export {shlex.quote(f'{name}={value}')}; " for name, value in variables.items())
    return f"({exports}{script}) >{log} 2>&1"


def _log(sandbox: Sandbox, path: str) -> str:
    return "".join(entry.data[-_MAX_LOG_BYTES:].decode(errors="replace") for _, entry in sandbox.read([path]))


def _for_want_of(processes: list[str], *, forked: bool) -> str:
    names = some([name[:100] for name in processes])
    if forked:
        return (
            "The reference solution passes only where the verifier shares files with its running processes, "
            f"which a grading fork keeps apart: {names}"
        )
    return (
        "The reference solution fails only because this backend's forks hold files and lack its running "
        f"processes: {names} Use --backend live."
    )
