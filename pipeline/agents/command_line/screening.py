"""What of an agent's request may leave the sandbox.

Providers search the web, fetch addresses, run code and read stored objects when a request asks them
to, and each has its own way to ask. So only what is listed here passes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from probe_resume.pipeline.agents.command_line.relay import VERSION_HEADERS
from probe_resume.pipeline.agents.models.http_client import APIS
from probe_resume.pipeline.agents.models.settings import ApiName
from probe_resume.pipeline.agents.models.wire import Json

_SHARED_FIELDS = "tools tool_choice parallel_tool_calls stream temperature top_p prompt_cache_key"
_FIELDS: dict[ApiName, set[str]] = {
    "chat": {
        *_SHARED_FIELDS.split(),
        *("messages", "max_tokens", "max_completion_tokens", "stop", "seed", "response_format"),
        *("frequency_penalty", "presence_penalty", "reasoning_effort", "verbosity"),
    },
    "responses": {*_SHARED_FIELDS.split(), "input", "instructions", "max_output_tokens", "reasoning", "text"},
    "messages": {
        *("messages", "system", "max_tokens", "tools", "tool_choice", "stream", "stop_sequences"),
        *(
            "temperature",
            "top_p",
            "top_k",
            "thinking",
            "output_config",
            "context_management",
            "cache_control",
        ),
    },
}
_NOT_WORTH_A_NOTE = {"model", "store", "include", "stream_options", "metadata", "client_metadata"}
# Tools that the agent itself carries out.
_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch")
_MESSAGES_TOOLS = re.compile(r"custom|(bash|text_editor|memory)_\d+")
_TOOL_FIELDS = {
    *("input_schema", "input_examples", "eager_input_streaming", "max_characters"),
    *("type", "name", "description", "parameters", "strict", "format", "output_schema"),
    *("function", "custom", "tools", "defer_loading", "execution", "cache_control"),
}
_ITEMS = (
    *("message", "agent_message", "reasoning", "compaction", "additional_tools"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    *("local_shell_call", "local_shell_call_output", "apply_patch_call", "apply_patch_call_output"),
    *("tool_search_call", "tool_search_output"),
)
_PARTS = (
    *("text", "input_text", "output_text", "reasoning_text", "refusal", "encrypted_content"),
    *("image_url", "input_image"),
)
_BLOCKS = (
    *("text", "image", "document", "thinking", "redacted_thinking"),
    *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
)
_POINTERS = ("url", "urls", "uri", "file_id", "file_ids", "images")  # how the names of such fields end


class Forbidden(Exception):
    """The request would mean something else without the part that may not pass."""


@dataclass(frozen=True)
class Screened:
    body: Json
    dropped: set[str]


def screen(api: ApiName, given: Json, headers: Mapping[str, str]) -> Screened:
    """Raises Forbidden, or one of wire.MALFORMED for a body of the wrong shape."""
    for name in ("previous_response_id", "conversation", "prompt", "container", "thread"):
        if given.get(name):
            raise Forbidden(f"`{name}` refers to state at the provider; send the whole conversation")
    body = {name: value for name, value in given.items() if name in _FIELDS[api]}
    dropped = given.keys() - body.keys() - _NOT_WORTH_A_NOTE
    if isinstance(body.get("input"), str):
        body["input"] = [{"role": "user", "content": body["input"]}]
    items = body[APIS[api].conversation]
    _check_shape(api, body)
    for item in items:
        _check_item(api, item)
        _drop_hosted_tools(api, item, dropped)
    _drop_hosted_tools(api, body, dropped)
    choice = body.get("tool_choice")
    kinds = ("auto", "any", "tool", "none") if api == "messages" else _TOOLS
    if not (
        choice.get("type") in kinds if isinstance(choice, dict) else choice in ("auto", "none", "required")
    ):
        body.pop("tool_choice", None)
    if not any(holder.get("tools") for holder in (body, *items)):  # providers then refuse these
        body = {name: value for name, value in body.items() if "tool" not in name}
    if api == "responses":
        body |= {"store": False, "include": ["reasoning.encrypted_content"]}
    if api == "messages":
        _check_blocks(body.get("system"))
        # The other edits have the provider call a model, which the reply's counts leave out.
        edits = (body.pop("context_management", None) or {}).get("edits") or []
        if kept := [edit for edit in edits if edit["type"].startswith("clear_")]:
            body["context_management"] = {"edits": kept}
        dropped.update(f"the edit {edit['type']}" for edit in edits if edit not in kept)
        body["extra_headers"] = {
            name: headers[name]
            for name in VERSION_HEADERS
            if re.fullmatch(r"[\w.-][\w., -]{0,2000}(?<! )", headers.get(name, ""), re.ASCII)
        }
    return Screened(body, dropped)


def _check_shape(api: ApiName, body: Json) -> None:
    """As far as the client reads a request, to set the run's effort and cache marks."""
    items = body[APIS[api].conversation]
    if not (items and isinstance(items, list) and isinstance(body.get("instructions") or "", str)):
        raise ValueError("the conversation must be a list, and the instructions text")
    if api != "responses" and not all("role" in item for item in items):
        raise ValueError("each message must have a role")
    for name, kind in (("thinking", dict), ("output_config", dict), ("reasoning", dict), ("max_tokens", int)):
        if body.get(name) is None:
            body.pop(name, None)
        elif not isinstance(body[name], kind):
            raise ValueError(f"`{name}` is of the wrong type")


def _drop_hosted_tools(api: ApiName, holder: Json, dropped: set[str]) -> None:
    if "tools" not in holder:
        return
    tools, holder["tools"] = holder["tools"] or [], []
    for tool in tools:
        if _is_run_by_agent(api, tool):
            _drop_hosted_tools(api, tool, dropped)
            dropped.update(f"a tool's {name}" for name in tool.keys() - _TOOL_FIELDS)
            holder["tools"].append({name: value for name, value in tool.items() if name in _TOOL_FIELDS})
        else:
            dropped.add(f"the tool {tool.get('type')}")


def _is_run_by_agent(api: ApiName, tool: Json) -> bool:
    kind = tool.get("type")
    if api == "messages":
        return "input_schema" in tool if kind is None else bool(_MESSAGES_TOOLS.fullmatch(kind))
    return kind in _TOOLS or (kind, tool.get("execution")) == ("tool_search", "client")


def _check_blocks(content: Any) -> None:
    for block in [] if isinstance(content, str | None) else content:
        if block["type"] not in _BLOCKS:
            raise Forbidden(f"content of type {block['type']} cannot pass")
        if (source := block.get("source")) and source["type"] not in ("base64", "text"):
            raise Forbidden(f"a source of type {source['type']} would have the provider fetch something")
        if "tool" in block and block["tool"]["type"] != "tool_reference":
            raise Forbidden("a tool can be defined only under `tools`")
        _check_blocks(block.get("content"))
        _check_inline({name: value for name, value in block.items() if name not in ("input", "content")})


def _check_item(api: ApiName, item: Json) -> None:
    if api == "messages":
        _check_blocks(item.get("content"))
        _check_inline({name: value for name, value in item.items() if name != "content"})
        return
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind not in _ITEMS:
        raise Forbidden(f"an item of type {kind} cannot pass")
    for content in (item.get("content"), item.get("output")):
        for part in [content] if isinstance(content, dict) else content if isinstance(content, list) else []:
            if part.get("type") not in _PARTS:
                raise Forbidden(f"content of type {part.get('type')} cannot pass")
    _check_inline({name: value for name, value in item.items() if name != "tools"})


def _check_inline(value: Any, name: str = "") -> None:
    if isinstance(value, dict):
        for inner, each in value.items():
            _check_inline(each, inner.lower())
    elif isinstance(value, list):
        for each in value:
            _check_inline(each, name)
    elif value and name.endswith(_POINTERS) and not str(value).startswith("data:"):
        raise Forbidden(f"`{name}` would have the provider fetch something; send it as a data: URL")
