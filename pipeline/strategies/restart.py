"""The same critic, feedback and clock as Probe-and-Resume, but a rejected actor starts over."""

from dataclasses import replace

from probe_resume.pipeline.agents.choose_actor import open_actor
from probe_resume.pipeline.agents.choose_critic import choose_critic
from probe_resume.pipeline.agents.prompts import render
from probe_resume.pipeline.strategies.search import Search


def probe_and_restart(search: Search) -> str:
    context = search.context
    critic = choose_critic(context)
    assert critic, "check_settings refuses restart without a critic"
    feedbacks: list[str] = []
    for _ in search.rounds():
        since = len(context.transcript.events)
        with search.initial.fork() as sandbox, open_actor(context, sandbox) as actor:
            claim = search.claim(sandbox, actor.work(sandbox.shell, None))
        verdict = search.probe(critic, claim, search.trajectory(since))
        if verdict is None:
            return "no_verdict"
        if verdict.accept:
            return "accepted"
        # A new actor has nothing to resume, so the feedback is part of its task.
        feedbacks.append(verdict.feedback)
        statement = render("actor_restart", statement=search.context.statement, feedbacks=feedbacks)
        context = replace(context, statement=statement)
    return "round_cap"
