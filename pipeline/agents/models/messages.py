"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile

from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.interface import Message, Reply, Tool
from probe_resume.pipeline.agents.models.settings import Effort
from probe_resume.pipeline.agents.models.wire import Json

# The API needs a limit, which thinking counts towards.
MAX_TOKENS, MAX_TOKENS_AT_HIGHEST_EFFORTS = 32_000, 64_000
# For models that take a number of tokens to think in, and no effort.
THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384, "xhigh": 32_768, "max": 57_344}
LEAST_BUDGET = 1024
THINKING = ("thinking", "redacted_thinking")


def _request(messages: Sequence[Message], tools: Sequence[Tool]) -> Json:
    system = list(takewhile(lambda message: message.role == "system", messages))
    turns: list[Json] = []
    for message in messages[len(system) :]:
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message)
    # Streamed, because the provider may drop a connection that is idle for as long as a reply can take.
    body: Json = {"messages": turns, "stream": True}
    if system:
        body["system"] = [block for message in system for block in _blocks(message)]
    if tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in tools
        ]
    return body


def _blocks(message: Message) -> list[Json]:
    if message.role == "tool":
        return [{"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}]
    blocks = list(_said(message))
    if all(block["type"] in THINKING for block in blocks):  # the API takes no empty text or turn
        blocks.append({"type": "text", "text": wire.NO_TEXT})
    return blocks


def _said(message: Message) -> Iterator[Json]:
    """Thinking goes back whole and in its place, between the text and the calls."""
    calls = {}
    for call in message.calls:
        function = wire.sendable(call)
        given = json.loads(function["arguments"])
        calls[call.id] = {"type": "tool_use", "id": call.id, "name": function["name"], "input": given}
    blocks: Sequence[Json] = message.native or [{"type": "text", "text": message.text}]
    for block in blocks:
        if block["type"] in THINKING or (block["type"] == "text" and block["text"].strip()):
            yield block
        elif block["type"] == "tool_use" and block["id"] in calls:
            yield calls.pop(block["id"])
    yield from calls.values()


def with_effort(body: Json, effort: Effort | None, by_budget: bool) -> Json:
    """`by_budget` is for a model that has said that it takes no effort."""
    limit = MAX_TOKENS_AT_HIGHEST_EFFORTS if effort in ("xhigh", "max") else MAX_TOKENS
    body = {"max_tokens": limit} | body
    if effort is None:
        return body
    config = {name: value for name, value in body.pop("output_config", {}).items() if name != "effort"}
    # A system message may change the effort from there on.
    turns = [{name: turn[name] for name in turn if name != "output_config"} for turn in body["messages"]]
    body["messages"] = [turn for turn in turns if turn.get("content") or turn["role"] != "system"]
    budget = min(THINKING_BUDGETS.get(effort, 0), body["max_tokens"] - 1)
    if effort == "none" or (by_budget and budget < LEAST_BUDGET):
        body["thinking"] = {"type": "disabled"}
    elif by_budget:
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    else:
        config["effort"] = effort
        if (body.get("thinking") or {}).get("type") != "adaptive":
            body["thinking"] = {"type": "adaptive", "display": "summarized"}
    return body | {"output_config": config} if config else body


def with_cache_marks(body: Json) -> Json:
    turns = wire.with_cache_marks(
        body["messages"], lambda turn: turn | {"content": wire.marked(turn.get("content"))}
    )
    # The tools and the system prompt are the same in every trial, so they get a mark of their own.
    return (
        body | {"messages": turns} | ({"system": wire.marked(body["system"])} if body.get("system") else {})
    )


def _read(body: Json) -> Reply:
    stop, content = body["stop_reason"], body["content"]
    if stop in (None, "schema_enforcement_failed"):
        raise ValueError("the reply was not finished")
    uses = [block for block in content if block["type"] == "tool_use"]
    calls = wire.tool_calls(
        (use.get("id"), {"name": use.get("name"), "arguments": use.get("input") or "{}"}) for use in uses
    )
    ids = iter(calls)
    native = [
        {"type": "tool_use", "id": next(ids).id} if block["type"] == "tool_use" else block
        for block in content
        if block["type"] != "thinking" or "signature" in block  # without one it was cut off
    ]
    message = Message(
        role="assistant",
        text="\n\n".join(block["text"] for block in content if block["type"] == "text"),
        calls=calls,
        reasoning="\n\n".join(filter(None, (block.get("thinking") for block in content))),
        native=tuple(native) if any(block["type"] not in ("text", "tool_use") for block in native) else (),
    )
    cut_off = stop in ("max_tokens", "model_context_window_exceeded")
    return Reply(message=message, refused=stop == "refusal", cut_off=cut_off)


def _assemble(events: list[Json]) -> Json:
    body: Json = {}
    blocks: dict[int, Json] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                body = event["message"]
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                for name in ("text", "thinking", "signature", "partial_json"):
                    if piece := event["delta"].get(name):
                        field = "input" if name == "partial_json" else name  # left as text: it may be cut off
                        pieces.setdefault((event["index"], field), []).append(piece)
            case "message_delta":
                counts = {name: count for name, count in (event.get("usage") or {}).items() if count}
                body |= event["delta"] | {"usage": (body.get("usage") or {}) | counts}
            case "error":
                body["error"] = event["error"]
    for (index, field), each in pieces.items():
        blocks[index][field] = "".join(each)
    return body | {"content": list(blocks.values())}


def _effort_of(body: Json) -> object:
    return (body.get("output_config") or {}).get("effort")


MESSAGES = wire.Api("/v1/messages", "messages", _request, _read, _assemble, _effort_of)
