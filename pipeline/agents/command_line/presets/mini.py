"""Runs in the sandbox: mini-swe-agent's own agent, prompts and environment, with a way to resume.

Usage: mini.py chat|responses|messages COMMAND_TIMEOUT TRAJECTORY TEXT_FILE
The text is the task. Once the trajectory exists it is the feedback, or the news of an interruption.
"""

import json
import os
import sys
import types
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

RESUME = """A reviewer ran your submission in a copy of the repository and did not accept it:

{feedback}

Your files are as you left them. The reviewer can be mistaken, so reproduce each failure first. \
Repair what is wrong, then submit again in the same way."""
GATEWAY = ("OPENAI_", "ANTHROPIC_")  # how its variables begin
SUBMITTED = {"output": "", "returncode": 0, "exception_info": ""}
SKIPPED = {"output": "", "returncode": -1, "exception_info": "not run, or its output was not kept"}


def main(api: str, command_timeout: str, trajectory: Path, text: str) -> bool:
    switched = trajectory.with_name("needs-responses")
    api = "responses" if switched.exists() else api
    given = dict(os.environ)
    os.environ.update(
        MSWEA_SILENT_STARTUP="1",
        MSWEA_GLOBAL_CONFIG_DIR=str(trajectory.parent),
    )
    sys.modules["requests"] = types.ModuleType("requests")  # only `_query` uses it, which is replaced
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import builtin_config_dir, get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import openrouter_model as chat_model
    from minisweagent.models import openrouter_response_model as response_model

    os.environ.clear()
    os.environ.update({name: value for name, value in given.items() if not name.startswith(GATEWAY)})

    def post(route: str, body: Any) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(given["OPENAI_BASE_URL"] + route, json.dumps(body).encode()) as response:
                return json.load(response) | {"usage": {}}  # the gateway keeps the accounts
        except urllib.error.HTTPError as error:
            if not trajectory.exists() and json.load(error)["error"]["code"] == "needs_responses":
                switched.touch()
                os.execve(sys.executable, [sys.executable, *sys.argv], given)
            raise

    def query(messages: list[Any]) -> Any:
        if api == "responses":
            return post("/responses", {"input": messages, "tools": [response_model.BASH_TOOL_RESPONSE_API]})
        if api == "messages":
            return as_completion(post("/messages", as_messages(messages, chat_model.BASH_TOOL["function"])))
        return post("/chat/completions", {"messages": messages, "tools": [chat_model.BASH_TOOL]})

    # Of mini's models, these two speak the plain APIs.
    kind = response_model.OpenRouterResponseModel if api == "responses" else chat_model.OpenRouterModel
    config = get_config_from_spec(builtin_config_dir / "mini.yaml")
    model = kind(**config["model"], model_name="gateway", cost_tracking="ignore_errors")
    model._query = query
    model.abort_exceptions = [Exception]  # the gateway has already retried what is worth retrying
    environment = LocalEnvironment(**config["environment"], timeout=int(command_timeout))
    agent = DefaultAgent(model, environment, **config["agent"] | {"cost_limit": 0, "output_path": trajectory})
    if trajectory.exists():
        resume(agent, json.loads(trajectory.read_text())["messages"], text)
    ending = agent.run(text)
    print(ending["submission"] or ending["exit_status"])
    return bool(ending["exit_status"] == "Submitted")


def as_messages(chat: list[Any], tool: Any) -> Any:
    """A request in the Messages API, which mini speaks only through litellm."""
    system, *rest = chat
    turns = []
    for message in rest:
        if message["role"] == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": message["tool_call_id"],
                "content": message["content"],
            }
            turns.append({"role": "user", "content": [result]})
        else:
            turns.append({"role": message["role"], "content": message.get("blocks") or message["content"]})
    offered = {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    return {"system": system["content"], "messages": turns, "tools": [offered]}


def as_completion(reply: Any) -> Any:
    """The blocks are kept beside the text and the calls, since thinking must go back whole."""
    blocks = reply["content"]
    calls = [
        {"id": block["id"], "function": {"name": block["name"], "arguments": json.dumps(block["input"])}}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    text = "".join(block.get("text", "") for block in blocks)
    message = {"role": "assistant", "content": text, "tool_calls": calls, "blocks": blocks}
    finish = "length" if reply["stop_reason"] == "max_tokens" else "tool_calls" if calls else "stop"
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": {}}


def resume(agent: Any, history: list[Any], text: str) -> None:
    """`run` always opens a new conversation, so the first step swaps the old one in."""
    if history[-1].get("role") == "exit":
        history.pop()
        # Submitting ends mini before it answers that reply's calls, and an API wants each one answered.
        outputs = [
            SUBMITTED if "COMPLETE_TASK_AND_SUBMIT" in action["command"] else SKIPPED
            for action in history[-1]["extra"]["actions"]
        ]
        history += agent.model.format_observation_messages(history[-1], outputs)
        text = RESUME.format(feedback=text)
    history.append(agent.model.format_message(role="user", content=text))

    def first_step() -> Any:
        del agent.step
        agent.messages = history
        return agent.step()

    agent.step = first_step


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]).read_text()))
