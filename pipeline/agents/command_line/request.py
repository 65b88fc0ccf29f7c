"""An agent's own request, on any of the three APIs, as the messages and tools that are recorded."""

from collections.abc import Iterable, Iterator

from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.interface import Message, Tool, ToolCall
from probe_resume.pipeline.agents.models.wire import Json

_TEXTS = ("text", "input_text", "output_text", "refusal")
_NOT_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_FREE_FORM = {"type": "object", "properties": {"input": {"type": "string"}}}


def is_from_model(item: Json) -> bool:
    return item.get("role") == "assistant" or str(item.get("type")).endswith(("_call", "reasoning"))


def messages_in(items: Iterable[Json]) -> list[Message]:
    """The Responses API has several items for one reply, and Messages one for several tools' results."""
    messages: list[Message] = []
    for item in items:
        if not is_from_model(item):
            messages += _told(item)
            continue
        said = _said(item)
        if messages and (earlier := messages[-1]).role == "assistant":
            messages[-1] = Message(
                role="assistant",
                text=_joined([earlier.text, said.text]),
                reasoning=_joined([earlier.reasoning, said.reasoning]),
                calls=earlier.calls + said.calls,
            )
        else:
            messages.append(said)
    return messages


def tools_in(holders: Iterable[Json]) -> Iterator[Tool]:
    """Besides the request itself, an item of its conversation or a namespace may hold some."""
    for tool in (tool for holder in holders for tool in holder.get("tools") or ()):
        if "tools" in tool:
            yield from tools_in([tool])
            continue
        inner = tool.get("function") or tool.get("custom") or tool
        schema = inner.get("parameters") or inner.get("input_schema")
        yield Tool(
            name=inner.get("name") or tool["type"],
            description=inner.get("description") or "",
            parameters=schema or (_FREE_FORM if tool.get("type") == "custom" else {"type": "object"}),
        )


def call_in(item: Json) -> ToolCall:
    """Of an item of the Responses API. The parts of a call that is no function's become its arguments."""
    parts: Json = {name: item[name] for name in ("input", "arguments", "action", "operation") if name in item}
    return ToolCall(
        id=str(item["call_id"]),
        name=str(item.get("name") or item.get("type")),
        arguments=item["arguments"] if item.get("type") == "function_call" else wire.dump(parts),
    )


def _said(item: Json) -> Message:
    if item.get("type") == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        return Message(role="assistant", reasoning=_joined(part["text"] for part in parts))
    if "call_id" in item:
        return Message(role="assistant", calls=(call_in(item),))
    blocks = _blocks(item.get("content"))
    functions = [(call.get("id"), call["function"]) for call in item.get("tool_calls") or ()]
    functions += [
        (use["id"], {"name": use["name"], "arguments": use.get("input") or "{}"})
        for use in blocks
        if use["type"] == "tool_use"
    ]
    thoughts = (block.get("thinking") for block in (*blocks, *(item.get("thinking_blocks") or ())))
    return Message(
        role="assistant",
        text=_text(blocks),
        reasoning=item.get("reasoning_content") or item.get("reasoning") or _joined(thoughts),
        calls=wire.tool_calls(functions),
    )


def _told(item: Json) -> Iterator[Message]:
    blocks = _blocks(item.get("content", item.get("output")))
    if call_id := item.get("tool_call_id") or item.get("call_id"):
        yield Message(role="tool", text=_text(blocks), call_id=str(call_id))
        return
    for block in blocks:
        if block["type"] == "tool_result":
            yield Message(
                role="tool", text=_text(_blocks(block.get("content"))), call_id=block["tool_use_id"]
            )
    if text := _text(blocks):
        yield Message(role="system" if item.get("role") in ("system", "developer") else "user", text=text)


def _blocks(content: str | Json | list[Json] | None) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content or []


def _text(blocks: Iterable[Json]) -> str:
    """What is not text, such as an image, leaves only its kind."""
    return _joined(
        block.get("text") or block.get("refusal") if block["type"] in _TEXTS else f"[{block['type']}]"
        for block in blocks
        if block["type"] not in _NOT_CONTENT
    )


def _joined(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))
