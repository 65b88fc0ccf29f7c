"""The Chat Completions API."""

from collections.abc import Sequence

from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.interface import Message, Reply, Tool
from probe_resume.pipeline.agents.models.wire import Json
from probe_resume.pipeline.core.records import Usage

# Reasoning and signatures that providers add to a message or a call, and want to see again.
ECHOED = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")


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


def _read(body: Json) -> Reply:
    choice = body["choices"][0]
    finish = choice.get("finish_reason")
    message = choice.get("message") or {} if finish == "content_filter" else choice["message"]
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
            role="assistant", text=text or refusal, calls=calls, native=tuple(filter(None, native))
        ),
        usage=Usage(),
        refused=bool(refusal) or finish == "content_filter",
        cut_off=finish == "length",
    )


def _assemble(events: list[Json]) -> Json:
    body: Json = {}
    texts: dict[str, list[str]] = {"content": [], "refusal": [], "reasoning_content": []}
    calls: dict[int, Json] = {}
    finish = None
    for event in events:
        body |= {name: event[name] for name in ("usage", "error", "service_tier") if event.get(name)}
        for choice in event.get("choices") or []:
            finish = choice.get("finish_reason") or finish
            delta = choice.get("delta") or {}
            for name, pieces in texts.items():
                pieces.append(wire.text_of(delta.get(name)))
            for piece in delta.get("tool_calls") or []:
                fresh = {"id": piece.get("id"), "function": {"name": "", "arguments": ""}}
                function = calls.setdefault(piece.get("index", len(calls)), fresh)["function"]
                for name in function:
                    function[name] += (piece.get("function") or {}).get(name) or ""
    if finish:  # without one, the stream broke off
        message = {name: "".join(pieces) for name, pieces in texts.items()}
        body["choices"] = [{"message": {**message, "tool_calls": [*calls.values()]}, "finish_reason": finish}]
    return body


CHAT = wire.Api("/chat/completions", _request, _read, _assemble)
