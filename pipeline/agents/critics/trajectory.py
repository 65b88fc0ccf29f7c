"""The actor's work as the critic reads it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from probe_resume.pipeline.agents.shortening import STUB_LENGTH
from probe_resume.pipeline.core.records import Event
from probe_resume.pipeline.core.text import clip

LONGEST_VIEW = 2_000_000
SHORTEST_VIEW = 500
_OUR_TAGS = re.compile(r"<(?=\s*/?\s*(?:trajectory|check_results|lost_processes|actor_\w+)\b)", re.IGNORECASE)


def trajectory_of(events: Iterable[Event]) -> list[Event]:
    """What the actor said, ran and claimed, and the feedback that it got."""
    return [
        event.model_copy(update={"exchange": None})  # with the actor's prompts and reasoning
        for event in events
        if event.verdict == "reject" or (event.agent == "actor" and event.kind not in ("prompt", "note"))
    ]


def as_data(text: str) -> str:
    """Text that the actor controls cannot close the part of the prompt that holds it."""
    return _OUR_TAGS.sub("&lt;", text)


def views(trajectory: Sequence[Event]) -> Iterator[str]:
    """The whole trajectory, and then forms of it that are each at most half as long as the last."""
    parts = [(tag, as_data(text)) for event in trajectory for tag, text in _parts(event) if text]
    length = LONGEST_VIEW
    while length >= SHORTEST_VIEW:
        view = _within(parts, length)
        yield view
        length = len(view) // 2


def _parts(event: Event) -> Iterator[tuple[str, str]]:
    if event.kind == "command":
        yield "actor_ran", (event.command if event.tool == "bash" else f"{event.tool} {event.command}") or ""
        ending = "timed out" if event.timed_out else f"exit code {event.exit_code}"
        yield "actor_saw", event.text if event.exit_code is None else f"{event.text.rstrip()}\n[{ending}]"
    else:
        tags = {"reply": "actor_said", "claim": "actor_claimed", "verdict": "actor_was_told"}
        yield tags[event.kind], event.text


def _within(parts: Sequence[tuple[str, str]], length: int) -> str:
    """Old output is shortened first, then other old text, and then the middle is left out."""
    texts = [text for _, text in parts]
    excess = sum(len(text) + 2 * len(tag) + 8 for tag, text in parts) - length
    for index in sorted(range(len(parts) - 1), key=lambda i: parts[i][0] != "actor_saw"):
        if excess > 0:
            texts[index] = clip(texts[index], STUB_LENGTH)
            excess -= len(parts[index][1]) - len(texts[index])
    tagged = (f"<{tag}>\n{text}\n</{tag}>" for (tag, _), text in zip(parts, texts, strict=True))
    return clip("\n".join(tagged), length)
