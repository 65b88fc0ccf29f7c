"""The same critic, feedback and clock as Probe-and-Resume, but a rejected actor starts over."""

from probe_resume.pipeline.strategies.search import Search


def probe_and_restart(search: Search) -> str:
    context = search.context
    statement, feedbacks = context.statement, []
    with search.open_critic() as critic:
        assert critic, "check_settings refuses restart without a critic"
        for _ in search.rounds():
            since = len(context.transcript.events)
            with search.initial.fork() as sandbox, search.open_actor(sandbox, statement) as actor:
                claim = search.claim(sandbox, actor.work(sandbox.shell, None))
            verdict = search.probe(critic, claim, search.trajectory(since))
            if verdict is None:
                return "no_verdict"
            if verdict.accept:
                return "accepted"
            # A new actor has nothing to resume, so the feedback is part of its task.
            feedbacks.append(verdict.feedback)
            statement = context.render("actor_restart", feedbacks=feedbacks)
    return "round_cap"
