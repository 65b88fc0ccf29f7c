"""Probe-and-Resume (arXiv:2610.21088)."""

from probe_resume.pipeline.strategies.search import Search


def probe_and_resume(search: Search) -> str:
    """Run the loop, and say why it ended. The last claim is the one submitted.

    Time or money can run out at any step. That ends the loop too, and the claims so far stand.
    """
    with (
        search.initial.fork() as sandbox,
        search.open_actor(sandbox) as actor,
        search.open_critic() as critic,
    ):
        feedback = None
        for _ in search.rounds():
            # The actor works, or resumes where it stopped, until it claims to be done.
            summary = actor.work(sandbox.shell, feedback)
            claim = search.claim(sandbox, summary)
            if critic is None:
                return "claimed"

            # The critic probes fresh forks of the candidate and of the initial state.
            verdict = search.probe(critic, claim, search.trajectory())
            if verdict is None:
                return "no_verdict"
            if verdict.accept:
                return "accepted"

            # The forks are gone. Only the feedback returns.
            feedback = verdict.feedback
    return "round_cap"
