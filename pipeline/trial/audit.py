"""The audit: when the loop has ended, the critic's checks meet the reference. It changes no outcome."""

import logging
from collections.abc import Mapping, Sequence

from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.records import Audit, AuditedCheck, CheckRun, ClaimResult, Result
from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.sandbox.interruption import check_interruption
from probe_resume.pipeline.sandbox.network.connected import Network
from probe_resume.pipeline.trial.jobs import Regrade
from probe_resume.pipeline.trial.prepare import PreparedTask

_log = logging.getLogger(__name__)


def audit(result: Result, task: PreparedTask, timeout: float) -> Result:
    """A graded result with its audit. The findings go into the result alone, never into the transcript."""
    return _with_runs(result, _on_reference(_failing_scripts(result), task, timeout))


def audit_again(result: Result, job: Regrade, task: PreparedTask, timeout: float) -> Result:
    """The audit of a regraded result, from what the checks did on the reference the first time.

    A check that is still to be run is run only if it had no network, which may have changed since.
    """
    runs: dict[str, CheckRun | None] = {}
    if not job.task_has_changed:
        for claim in job.earlier.claims:
            runs |= {check.script: check.on_reference for check in claim.checks if check.on_reference}
    if not (task.network or result.hosts):
        unaudited = [script for script in _failing_scripts(result) if script not in runs]
        runs |= _on_reference(unaudited, task, timeout)
    return _with_runs(result, runs)


def _failing_scripts(result: Result) -> list[str]:
    """The scripts of the checks that fail on a claim, each once."""
    checks = [check for claim in result.claims for check in claim.checks]
    return list(dict.fromkeys(check.script for check in checks if check.fails_on_claim))


def _on_reference(scripts: Sequence[str], task: PreparedTask, timeout: float) -> dict[str, CheckRun | None]:
    if not (scripts and task.grader.has_reference):
        return {}
    # Imported here, since grading a patch needs no agent.
    from probe_resume.pipeline.agents.critics.checks import run_check

    runs = {}
    try:
        with phase("auditing"), task.grader.reference_state() as solved:
            reference = Network(task.network).attach(solved)  # as the checks had on the claim
            for script in scripts:
                runs[script] = run_check(script, reference, timeout)
    except (HarnessFault, Ungradable, Wrecked) as problem:
        advice = "" if task.network else "; `regrade` tries again"
        _log.warning("A rejection is left unaudited%s. %s", advice, problem)
    check_interruption()  # the signal that stops us may have ended a check too
    return runs


def _with_runs(result: Result, runs: Mapping[str, CheckRun | None]) -> Result:
    return result.model_copy(update={"claims": tuple(_with_audit(claim, runs) for claim in result.claims)})


def _with_audit(claim: ClaimResult, runs: Mapping[str, CheckRun | None]) -> ClaimResult:
    vindicated: Audit = "missed_by_hidden_tests" if claim.resolved else "confirmed"

    def judged(check: AuditedCheck) -> AuditedCheck:
        if not (check.fails_on_claim and (ran := runs.get(check.script))):
            return check
        audit = vindicated if ran.exit_code == 0 else "fails_reference_too"
        return check.model_copy(update={"on_reference": ran, "audit": audit})

    checks = tuple(map(judged, claim.checks))
    # One check that tells the claim from the reference is enough, whatever else the critic asked for.
    found = [check.audit for check in checks if check.audit]
    audit = vindicated if vindicated in found else next(iter(found), None)
    return claim.model_copy(update={"checks": checks, "audit": audit})
