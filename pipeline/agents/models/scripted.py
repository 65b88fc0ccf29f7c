"""A real HTTP server on loopback that answers as a script says. It measures no model."""

import json
import socket
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

from probe_resume.pipeline.agents.models import scripted_wire as wire
from probe_resume.pipeline.agents.models.interface import Message
from probe_resume.pipeline.agents.models.scripted_wire import Call, CutOff, Refuse, Say, Think

MAX_REQUEST_BYTES = 64 * 2**20
MAX_CONNECTIONS = 4096

__all__ = [
    "Call",
    "CutOff",
    "Delay",
    "HangUp",
    "Raw",
    "Refuse",
    "Request",
    "Say",
    "Script",
    "ScriptedServer",
    "Step",
    "Think",
    "Trickle",
    "api_error",
    "in_order",
]


@dataclass(frozen=True)
class Request:
    path: str
    model: str
    messages: list[Message]  # the same for every API
    tools: list[str]
    body: dict[str, Any]
    headers: dict[str, str]  # names in lower case


@dataclass(frozen=True)
class Raw:
    """Exactly this response. A body that is not text is sent as JSON."""

    status: int
    body: object = ""
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Delay:
    seconds: float
    then: "Step"


@dataclass(frozen=True)
class Trickle:
    """The headers at once, then the body one byte at a time."""

    seconds_per_byte: float
    then: "Step"


@dataclass(frozen=True)
class HangUp:
    """Close the connection without a word."""


Step = wire.Part | Sequence[wire.Part] | Raw | Delay | Trickle | HangUp
Script = Callable[[Request], Step]


def api_error(
    status: int, code: str | None = None, message: str = "", retry_after: float | None = None
) -> Raw:
    """An error in OpenAI's shape, such as `api_error(429, "insufficient_quota")`."""
    error = {"message": message or f"scripted {code or status}", "type": code, "param": None, "code": code}
    return Raw(status, {"error": error}, {} if retry_after is None else {"Retry-After": f"{retry_after:g}"})


def in_order(*steps: Step) -> Script:
    """A script that gives each step once, whatever is asked."""
    left = list(steps)
    return lambda _: left.pop(0)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, connection: socket.socket, answer: "_Answer") -> None:
        self._answer = answer
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            self.send_error(411)
        elif len(length) > 12 or int(length) > MAX_REQUEST_BYTES:
            self.send_error(413)
        elif len(content := self.rfile.read(int(length))) == int(length):  # or else the client was killed
            self._answer(self, content)

    do_GET = do_POST

    def begin(self, status: int, length: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": str(length),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()

    def respond(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        self.begin(status, len(body), headers or {})
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Standard error belongs to the progress bar."""


_Answer = Callable[[_Handler, bytes], None]


class _Server:
    """A thread for each connection. Closing it ends them all."""

    def __init__(self, listener: socket.socket, answer: _Answer) -> None:
        self._listener = listener
        self._answer = answer
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Returns when no answer is being made any more."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes accept(), which close() would not
        self._acceptor.join()
        self._listener.close()
        for connection, thread in self._connections.copy().items():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if len(self._connections) >= MAX_CONNECTIONS:
                    connection.close()
                    continue
                thread = threading.Thread(target=self._serve, args=[connection], daemon=True)
                self._connections[connection] = thread
                thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):
                _Handler(connection, self._answer)
        finally:
            del self._connections[connection]


class ScriptedServer:
    """Speaks all three APIs, streamed or not. The script is called from many threads."""

    def __init__(self, script: Script, *, keep_requests: bool = True) -> None:
        self.requests: list[Request] = []
        self._script = script
        self._keep_requests = keep_requests
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._server = _Server(listener, self._answer)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._server.close()

    def _answer(self, http: _Handler, content: bytes) -> None:
        if http.command != "POST" or not wire.api_at(http.path):
            http.respond(404, b'{"error": {"message": "no such route"}}')
            return
        body = json.loads(content)
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(http.path, body["model"], wire.messages(body), wire.tools(body), body, headers)
        if self._keep_requests:
            self.requests.append(request)
        try:
            step = self._script(request)
        except Exception:  # a 400 is not retried, so the script's author sees this at once
            step = api_error(400, "script_failed", traceback.format_exc(limit=-2))
        with suppress(ConnectionError):
            self._send(http, request, step, seconds_per_byte=0)

    def _send(self, http: _Handler, request: Request, step: Step, seconds_per_byte: float) -> None:
        match step:
            case HangUp():
                http.close_connection = True
            case Delay():
                if not self._closing.wait(step.seconds):
                    self._send(http, request, step.then, seconds_per_byte)
            case Trickle():
                self._send(http, request, step.then, step.seconds_per_byte)
            case Raw():
                text = step.body if isinstance(step.body, str) else json.dumps(step.body)
                if not seconds_per_byte:
                    http.respond(step.status, text.encode(), step.headers)
                    return
                http.begin(step.status, len(text.encode()), step.headers)
                for byte in text.encode():
                    if self._closing.wait(seconds_per_byte):
                        return
                    http.wfile.write(bytes([byte]))
            case _:
                parts = step if isinstance(step, Sequence) else [step]
                kind = "text/event-stream" if request.body.get("stream") else "application/json"
                raw = Raw(
                    200,
                    wire.render(request.path, request.body, request.messages, parts),
                    {"Content-Type": kind},
                )
                self._send(http, request, raw, seconds_per_byte)
