"""A transcript as an ATIF 1.8 trajectory: the actor's steps, with each critic round as a sub-agent."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import groupby
from typing import Literal

from pydantic_core import from_json

from probe_resume.pipeline.core.records import Event, Result, Usage
from probe_resume.pipeline.export.swebench import model_name

Json = dict[str, object]

SCRIPTED = "The replies were scripted, so this measures no model."


@dataclass
class Step:
    source: Literal["system", "user", "agent"]
    opening: Event
    message: str = ""
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)

    def json(self, number: int) -> Json:
        usage = self.opening.usage if self.source == "agent" else None
        return _present(
            step_id=number,
            source=self.source,
            message=self.message,
            tool_calls=self.calls or None,
            observation={"results": self.results} if self.results else None,
            metrics=usage and _metrics(usage),
            llm_call_count=(usage and usage.replies) or None,  # ATIF allows no metrics beside a count of 0
            extra=self.opening.model_dump(
                include={"round", "seconds", "node", "parent_node"}, exclude_none=True
            ),
        )


def trajectory(result: Result, events: list[Event], critic_model: str | None) -> Json:
    session = f"{model_name(result)}/{result.instance_id}/trial-{result.trial}"
    steps: list[Step] = []
    probes: list[Json] = []
    for agent, turn in groupby(events, key=lambda event: event.agent):
        if agent == "actor":
            _extend(steps, list(turn))
            continue
        probe = list(turn)
        name = f"{session}/critic-{len(probes) + 1}"
        probe_steps: list[Step] = []
        _extend(probe_steps, probe)
        probes.append(_document(result, name, "critic", critic_model, probe_steps, probe))
        # The harness starts the critic, and the actor does not, so no tool call leads to it.
        verdict = next((event.verdict for event in probe if event.kind == "verdict"), None)
        reference = _present(
            subagent_trajectory_ref=[{"trajectory_id": name}], extra=verdict and {"verdict": verdict}
        )
        steps.append(Step("system", probe[0], "The critic was called.", results=[reference]))
    return _document(result, session, "actor", model_name(result), steps, events) | _present(
        session_id=session,
        subagent_trajectories=probes or None,
        extra=result.model_dump(mode="json", exclude={"folder"}),
    )


def _document(
    result: Result, name: str, role: str, model: str | None, steps: list[Step], billed: Iterable[Event]
) -> Json:
    total = sum((event.usage for event in billed if event.usage), Usage())
    return _present(
        schema_version="ATIF-v1.8",
        trajectory_id=name,
        agent=_present(name=f"probe-resume-{role}", version=version("probe-resume"), model_name=model),
        notes=SCRIPTED if result.scripted else None,
        steps=[step.json(number) for number, step in enumerate(steps, 1)],
        final_metrics={f"total_{key}": value for key, value in _metrics(total).items()}
        | {"total_steps": len(steps)},
    )


def _extend(steps: list[Step], events: list[Event]) -> None:
    """A model's reply and the calls that it made are one step."""
    reply: Step | None = None
    for event, starts_conversation in _with_starts(events):
        if event.kind == "prompt":
            steps.append(Step("system" if starts_conversation else "user", event, event.text))
            reply = None
        elif event.kind == "note":
            steps.append(Step("system", event, event.text))
        elif event.kind == "reply":
            steps.append(reply := Step("agent", event, event.text))
        elif event.verdict == "none":
            steps.append(Step("system", event, "There is no verdict."))
        else:
            if reply is None:  # an agent that is no model, or whose replies we do not see
                steps.append(Step("agent", event))
            _add_call(reply or steps[-1], event, f"call-{len(steps)}")


def _with_starts(events: list[Event]) -> Iterator[tuple[Event, bool]]:
    """A conversation begins with two prompts in a row, of which the first is the system prompt."""
    for place, event in enumerate(events):
        following = [later.kind for later in events[place + 1 : place + 2]]
        follows_prompt = place > 0 and events[place - 1].kind == "prompt"
        yield event, following == ["prompt"] and not follows_prompt


def _add_call(step: Step, event: Event, prefix: str) -> None:
    call_id = f"{prefix}-{len(step.calls) + 1}"
    name = {"claim": "submit", "verdict": "verdict"}.get(event.kind, event.tool or "bash")
    step.calls.append({"tool_call_id": call_id, "function_name": name, "arguments": _arguments(event)})
    if event.kind == "command":
        ending = _present(exit_code=event.exit_code, timed_out=event.timed_out)
        step.results.append({"source_call_id": call_id, "content": event.text, "extra": ending})


def _arguments(event: Event) -> Json:
    if event.kind == "claim":
        return {"summary": event.text}
    if event.kind == "verdict":
        requirements = [requirement.model_dump() for requirement in event.requirements]
        return {"accept": event.verdict == "accept", "requirements": requirements, "feedback": event.text}
    if event.tool not in (None, "bash"):
        with suppress(ValueError):
            if isinstance(arguments := from_json(event.command or "{}", allow_inf_nan=False), dict):
                return arguments
    return _present(command=event.command, fork=event.fork)


def _metrics(usage: Usage) -> Json:
    return _present(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cost_usd=usage.cost_usd,
    )


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
