"""Making room in a conversation that overflowed."""

from collections.abc import Sequence

from probe_resume.pipeline.agents.models.interface import Message
from probe_resume.pipeline.core.text import clip

STUB_LENGTH = 240  # what is left of an old output


def size(messages: Sequence[Message]) -> int:
    return sum(
        len(message.text) + sum(len(call.name) + len(call.arguments) for call in message.calls)
        for message in messages
    )


def shorten(history: Sequence[Message]) -> list[Message]:
    """About half as long, since each cut loses the prompt cache. Every call that stays keeps its answer.

    Old tool output goes first, then whole old turns, and only then any of the latest turn.
    """
    latest = max((i for i, message in enumerate(history) if message.role == "assistant"), default=0)
    old, recent = list(history[:latest]), list(history[latest:])
    before = size(history)
    if size(old) > size(recent):
        excess = before // 2
        for index, message in enumerate(old):
            if excess > 0 and message.role == "tool":
                old[index] = _clipped(message, STUB_LENGTH)
                excess -= len(message.text) - len(old[index].text)
        if excess > before // 4:
            old = _without_oldest_turns(old, excess)
    else:
        recent = [_clipped(message, max(STUB_LENGTH, len(message.text) // 2)) for message in recent]
    if size(old + recent) < before:
        return old + recent
    # Only calls and feedback are left. The latest feedback is worth more than any call.
    return [message for message in history if message.role == "user"][-1:]


def _clipped(message: Message, length: int) -> Message:
    return message.model_copy(update={"text": clip(message.text, length)})


def _without_oldest_turns(messages: Sequence[Message], excess: int) -> list[Message]:
    kept = []
    dropping = False
    for message in messages:
        if message.role == "assistant":
            dropping = excess > 0
        if dropping and message.role != "user":
            excess -= size([message])
        else:
            kept.append(message)
    return kept
