"""The host's half of relay.py. It uses the sandbox's shell and nothing else, so it suits every backend."""

import base64
import zlib
from dataclasses import dataclass

from pydantic import ValidationError

from probe_resume.pipeline.agents.command_line.relay import GREETING, MAX_REQUEST_BYTES
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.sandbox.interface import Shell, Wrecked

_SECONDS_TO_ANSWER = 120


class Request(Plain):
    method: str
    path: str
    body: bytes
    headers: dict[str, str] = {}  # those that say which version of the API the body is in


@dataclass(frozen=True)
class Response:
    status: int
    body: str
    kind: str = "application/json"


class Exit(Plain):
    status: int
    output: str  # its end
    was_waiting: bool = False  # for a response


class _Event(Plain):
    request: Request | None = None
    exit: Exit | None = None


def exchange(shell: Shell, port: int, response: Response | None) -> Request | Exit | None:
    """Deliver the last request's response, and wait a moment for what the agent does next."""
    line = ""
    if response:
        # Compressed, because a shell reads its commands slowly and a stream repeats itself.
        whole = f"{response.status} {response.kind}\n{response.body}".encode()
        line = base64.b64encode(zlib.compress(whole, 1)).decode()
    command = f"{{ echo '{GREETING} {line}' >&3; cat <&3; }} 3<>/dev/tcp/127.0.0.1/{port}"
    output = shell.run(command, _SECONDS_TO_ANSWER, 2 * MAX_REQUEST_BYTES).output
    try:
        event = _Event.model_validate_json(output)
    except ValidationError:
        raise Wrecked(f"the gateway's relay no longer answers: {output[-300:].strip()}") from None
    return event.request or event.exit
