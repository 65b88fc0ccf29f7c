"""Trials that end with no claim, with a claim whose state is lost, or with an exclusion."""

import pytest

import probe_resume
from probe_resume.pipeline.agents.models.scripted import ScriptedServer
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from support.shop import MEND
from support.shop_agents import SUBMIT, bash, mending, playing, rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("strategy", "command", "passes"),
    [("resume", MEND, True), ("resume", ":", False), ("branching", MEND, True), ("mcts", MEND, True)],
)
def test_what_an_actor_left_unclaimed_meets_the_verifier_and_changes_no_outcome(
    run, out, strategy, command, passes
):
    with ScriptedServer(playing(bash(command), SUBMIT)) as server:
        run(base_url=server.base_url, strategy=strategy, max_turns=1)
    [row] = rows(out)
    assert (row["outcome"], row["reason"], row["claims"]) == ("unresolved", "no_claim", [])
    assert (row["verifier_passed"], row["patch_resolved"]) == (passes, None)


def test_a_fault_in_grading_what_was_left_changes_no_outcome(run, out, cache, tmp_path, monkeypatch):
    def broken(*_):
        raise HarnessFault("no fork")

    with monkeypatch.context() as patched, ScriptedServer(mending) as server:
        patched.setattr("probe_resume.graders.grader.Grader.grade_state", broken)
        run(base_url=server.base_url, max_turns=1)
    assert [(row["reason"], row["verifier_passed"]) for row in rows(out)] == [("no_claim", None)]
    probe_resume.regrade(out, tmp_path / "new", cache=cache)
    assert [(row["reason"], row["verifier_passed"]) for row in rows(tmp_path / "new")] == [("no_claim", True)]


def test_an_ungraded_claim_whose_state_is_lost_goes_through_its_loop_again(run, out, monkeypatch):
    def broken(*_):
        raise HarnessFault("no fork")

    outside = f"{MEND}; mv shop.py /opt/real.py; ln -s /opt/real.py shop.py"
    with ScriptedServer(playing(bash(outside), SUBMIT)) as server:
        with monkeypatch.context() as patched:
            patched.setattr("probe_resume.graders.grader.Grader.grade_state", broken)
            assert run(base_url=server.base_url, critic="none").outcomes == {"error": 1}
        monkeypatch.setattr("probe_resume.pipeline.trial.claims.restore_state", lambda *_: None)
        assert run(base_url=server.base_url, critic="none").outcomes == {"resolved": 1}
    assert len(server.requests) == 2


@pytest.mark.parametrize(("settled", "then"), [(False, "resolved"), (True, "excluded")])
def test_a_continuation_checks_an_exclusion_again_unless_it_is_settled(run, out, monkeypatch, settled, then):
    def killed(*_, **__):
        raise Ungradable("reference_fails", "It was killed.", "Killed", settled=settled, from_cache=settled)

    with monkeypatch.context() as patched:
        patched.setattr("probe_resume.graders.grader.Grader.validate", killed)
        run()
    assert [(row["provisional"], row["from_cache"]) for row in rows(out)] == [(not settled, settled)]
    assert run().outcomes == {then: 1}
