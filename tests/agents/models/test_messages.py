"""Claude, on its own API and behind proxies. The SDK's types stand in for the live service."""

import json

import pytest
from anthropic import Anthropic
from anthropic.types import Message as SdkMessage
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from pydantic import TypeAdapter

from probe_resume.pipeline.agents.models.interface import Message
from probe_resume.pipeline.agents.models.scripted import Call, Raw, Say, ScriptedServer, Think, api_error

LS = Call("bash", {"command": "ls"})


def answers(reply, text="ok"):
    return [reply.message, *(Message(role="tool", text=text, call_id=c.id) for c in reply.message.calls)]


def stream(*events):
    return Raw(
        200, "".join(f"data: {json.dumps(e)}\n\n" for e in events), {"Content-Type": "text/event-stream"}
    )


def read_by_sdk(value):
    """What the SDK's types make of a request, which lacks any field that they do not know."""
    adapter = TypeAdapter(MessageCreateParamsStreaming)
    return json.loads(json.dumps(adapter.validate_python(value), default=list))


def test_requests_are_of_the_sdks_types_and_thinking_goes_back_whole(serve, key):
    content = [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "text", "text": "Look."},
        {"type": "redacted_thinking", "data": "two"},
        {"type": "tool_use", "id": "a", "name": "bash", "input": {"command": "ls"}},
        {"type": "tool_use", "id": "b", "name": "bash", "input": {}},
    ]
    first = Raw(200, {"content": content, "stop_reason": "tool_use"})
    client = serve(first, Say("Done."), api="messages", effort="high")
    client.ask(*answers(client.ask()), Message(role="user", text="Hurry."))
    sent = client.requests[1]
    assert read_by_sdk(sent.body) == sent.body
    _, said, told = sent.body["messages"]
    assert said["content"] == content
    assert [block["type"] for block in told["content"]] == ["tool_result", "tool_result", "text"]
    assert (sent.path, sent.headers["authorization"]) == ("/v1/messages", f"Bearer {key}")
    assert "anthropic-version" in sent.headers


def test_thinking_is_left_out_once_anything_before_it_has_changed(serve):
    def thoughts(history):
        history += answers(client.ask(*history))
        blocks = [block for turn in client.requests[-1].body["messages"] for block in turn["content"]]
        return [block["thinking"] for block in blocks if block["type"] == "thinking"]

    client, history = serve(*([Think(str(n)), LS] for n in range(5)), api="messages"), []
    assert [thoughts(history) for _ in range(3)] == [[], ["0"], ["0", "1"]]
    history[1] = history[1].model_copy(update={"text": "shortened"})
    assert [thoughts(history) for _ in range(2)] == [["0"], ["0", "3"]]


def test_a_stream_that_breaks_off_is_billed_and_asked_again(serve):
    begun = {
        "type": "message_start",
        "message": {"stop_reason": None, "usage": {"input_tokens": 900, "output_tokens": 1}},
    }
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    usage = serve(stream(begun), stream(begun, overloaded), Say("Fine."), api="messages").ask().usage
    assert usage.replies == 3 and usage.input_tokens > 1800


def test_the_sdk_itself_reads_the_scripted_server():
    asked = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi."}]}
    with (
        ScriptedServer(lambda _: [Think("Hm."), Say("Hello."), LS]) as server,
        Anthropic(base_url=server.base_url.removesuffix("/v1"), api_key="none") as sdk,
    ):
        whole = SdkMessage.model_validate(sdk.post("/v1/messages", body=asked, cast_to=object))
        with sdk.messages.stream(**asked) as events:
            streamed = events.get_final_message()
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    assert streamed.model_dump(exclude_none=True) == whole.model_dump(exclude_none=True)


def test_claude_behind_a_proxy_gets_cache_marks_and_its_thinking(serve):
    def chunk(finish=None, **delta):
        return {"choices": [{"delta": delta, "finish_reason": finish}]}

    pieces = [{"thinking": "H", "signature": ""}, {"thinking": "m."}, {"thinking": "", "signature": "s"}]
    call = {"index": 0, "id": "a", "function": {"name": "bash", "arguments": "{}"}}
    first = stream(
        *(chunk(thinking_blocks=[{"type": "thinking", **piece}]) for piece in pieces),
        chunk("tool_calls", tool_calls=[call]),
    )
    client = serve(first, Say("Done."), name="anthropic/claude-x")
    reply = client.ask()
    client.ask(*answers(reply))
    asked, said, result = client.requests[1].body["messages"]
    assert reply.message.reasoning == "Hm."
    assert said["thinking_blocks"] == [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    assert asked["content"][0]["cache_control"] == result["cache_control"] == {"type": "ephemeral"}
    assert set(said) == {"role", "content", "tool_calls", "thinking_blocks"}


@pytest.mark.parametrize(("name", "requests"), [("gpt-x", 2), ("claude-x", 3)])
def test_a_server_that_takes_no_cache_marks_gets_none(serve, name, requests):
    refusal = api_error(400, None, "Extra inputs are not permitted: cache_control")
    client = serve(lambda request: refusal if "cache_control" in str(request.body) else Say("a"), name=name)
    client.ask(), client.ask()
    assert len(client.requests) == requests
