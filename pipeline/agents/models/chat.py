"""The Chat Completions API."""

from collections.abc import Sequence

from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.interface import Message, Reply, Tool
from probe_resume.pipeline.agents.models.wire import Json

# Reasoning and signatures that providers add to a message or a call, and want to see again.
ECHOED = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "extra_content")


def _request(messages: Sequence[Message], tools: Sequence[Tool]) -> Json:
    body: Json = {"messages": [_message(message) for message in messages]}
    if tools:
        body["tools"] = [{"type": "function", "function": tool.model_dump()} for tool in tools]
    return body


def _message(message: Message) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if message.role != "assistant":
        return {"role": message.role, "content": message.text}
    echoes = {part.get("id"): part for part in message.native}
    sent: Json = {**echoes.get(None, {}), "role": "assistant", "content": message.text or wire.NO_TEXT}
    if message.calls:
        sent["content"] = message.text or None
        sent["tool_calls"] = [
            {**echoes.get(call.id, {}), "id": call.id, "type": "function", "function": wire.sendable(call)}
            for call in message.calls
        ]
    return sent


def with_cache_marks(body: Json) -> Json:
    """For Claude behind OpenRouter or LiteLLM, which caches nothing that is not marked."""

    def mark(message: Json) -> Json:
        if message["role"] == "tool":  # the mark belongs on the result, not inside it
            return message | wire.CACHE_MARK
        return message | {"content": wire.marked(message.get("content"))}

    first, *rest = body["messages"]
    if first["role"] != "system":
        return body | {"messages": wire.with_cache_marks(body["messages"], mark)}
    return body | {"messages": [mark(first), *wire.with_cache_marks(rest, mark)]}


def _read(body: Json) -> Reply:
    choice = body["choices"][0]
    finish = choice.get("finish_reason")
    filtered = str(finish).startswith("content_filter")  # Gemini adds its reason, and gives no message
    message = (choice.get("message") or {}) if filtered else choice["message"]
    found = message.get("tool_calls") or []
    calls = wire.tool_calls((call.get("id"), call["function"]) for call in found)
    text = wire.text_of(message.get("content"))
    refusal = wire.text_of(message.get("refusal"))
    if finish in ("error", "abort", "insufficient_system_resource") or not (
        finish or text or calls or refusal
    ):
        raise ValueError("the reply was not finished")
    native = [{name: message[name] for name in ECHOED if message.get(name)}]
    for call, original in zip(calls, found, strict=True):
        if echoed := {name: original[name] for name in ECHOED if original.get(name)}:
            native.append({"id": call.id, **echoed})
    return Reply(
        message=Message(
            role="assistant",
            text=text or refusal,
            calls=calls,
            reasoning=_reasoning(message),
            native=tuple(filter(None, native)),
        ),
        refused=bool(refusal) or filtered,
        cut_off=finish == "length",
    )


def _reasoning(message: Json) -> str:
    """Providers often give it twice: as text, and in signed blocks."""
    for name in ("reasoning_content", "reasoning"):
        if (text := message.get(name)) and isinstance(text, str):
            return text
    parts = message.get("thinking_blocks") or message.get("reasoning_details") or message.get("content")
    fields = ("thinking", "summary") if parts is message.get("content") else ("thinking", "summary", "text")
    found = (part.get(name) for part in (parts if isinstance(parts, list) else []) for name in fields)
    return "\n\n".join(filter(None, map(wire.text_of, found)))


def _assemble(events: list[Json]) -> Json:
    body: Json = {}
    texts: dict[str, list[str]] = {"content": [], "refusal": [], "reasoning_content": [], "reasoning": []}
    blocks: dict[str, list[Json]] = {"thinking_blocks": [], "reasoning_details": []}
    calls: dict[int, Json] = {}
    finish = None
    for event in events:
        body |= {name: event[name] for name in ("usage", "error", "service_tier") if event.get(name)}
        for choice in event.get("choices") or []:
            finish = choice.get("finish_reason") or finish
            delta = choice.get("delta") or {}
            for name, pieces in texts.items():
                pieces.append(wire.text_of(delta.get(name)))
            for name, joined in blocks.items():
                for piece in delta.get(name) or []:
                    _join(joined, piece)
            for piece in delta.get("tool_calls") or []:
                fresh = {**piece, "function": {"name": "", "arguments": ""}}
                function = calls.setdefault(piece.get("index", len(calls)), fresh)["function"]
                for name in function:
                    function[name] += (piece.get("function") or {}).get(name) or ""
    if finish:  # without one, the stream broke off
        message = {name: "".join(pieces) for name, pieces in texts.items()} | blocks
        body["choices"] = [{"message": {**message, "tool_calls": [*calls.values()]}, "finish_reason": finish}]
    return body


def _join(blocks: list[Json], piece: Json) -> None:
    """Reasoning is streamed in pieces, and a signature or opaque data ends its block."""
    last = blocks[-1] if blocks else {}
    if last.get("type") != piece["type"] or last.get("signature") or last.get("data"):
        blocks.append(dict(piece))
        return
    for name, value in piece.items():
        if value:
            last[name] = (last.get(name) or "") + value if name in ("thinking", "summary", "text") else value


CHAT = wire.Api(
    "/chat/completions", "messages", _request, _read, _assemble, lambda body: body.get("reasoning_effort")
)
