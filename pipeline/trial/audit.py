"""The audit: when the loop has ended, the critic's checks meet the reference. It changes no outcome."""

import logging
from collections.abc import Mapping, Sequence

from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.records import Audit, AuditedCheck, CheckRun, ClaimResult
from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.sandbox.interruption import check_interruption
from probe_resume.pipeline.sandbox.network.connected import Network
from probe_resume.pipeline.trial.prepare import PreparedTask

_log = logging.getLogger(__name__)


def audited(claims: Sequence[ClaimResult], task: PreparedTask, timeout: float) -> tuple[ClaimResult, ...]:
    """`claims` are graded. The findings go into the result alone, and never into the transcript."""
    scripts = dict.fromkeys(each.script for claim in claims for each in claim.checks if each.fails_on_claim)
    runs = _on_reference(list(scripts), task, timeout) if scripts and task.grader.has_reference else {}
    return tuple(_with_audit(claim, runs) for claim in claims)


@phase("auditing")
def _on_reference(scripts: Sequence[str], task: PreparedTask, timeout: float) -> dict[str, CheckRun | None]:
    # Imported here, since grading a patch needs no agent.
    from probe_resume.pipeline.agents.critics.checks import run_check

    runs = {}
    try:
        with task.grader.reference_state() as solved:
            reference = Network(task.network).attach(solved)  # as the checks had on the claim
            for script in scripts:
                runs[script] = run_check(script, reference, timeout)
    except (HarnessFault, Ungradable, Wrecked) as problem:
        _log.warning("A rejection is left unaudited; `regrade` tries again. %s", problem)
    check_interruption()  # the signal that stops us may have ended a check too
    return runs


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
