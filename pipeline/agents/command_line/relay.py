"""Runs in the sandbox, on the standard library alone: starts the agent and queues its requests.

It has no key and no way out. The host fetches each request, and brings its response, with a command in
the sandbox's shell. Nobody does that in a fork, so no fork has a gateway.
Usage: relay.py SCRIPT. Prints the port for those commands, and goes on in the background.
"""

import base64
import json
import os
import queue
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer

MAX_REQUEST_BYTES = 16 * 2**20  # a million tokens are a quarter of this
GREETING = "host"
IDLE_SECONDS = 1  # then the host gets a turn to look at its clock
OUTPUT_KEPT = 8000
VERSION_HEADERS = ("anthropic-version", "anthropic-beta")

Mailbox = queue.SimpleQueue[bytes]
_events: queue.SimpleQueue[tuple[dict[str, object], Mailbox]] = queue.SimpleQueue()
_unanswered: set[Mailbox] = set()


class _AgentHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        try:
            body = self._body()
        except (OverflowError, ValueError) as problem:
            self.send_error(413 if isinstance(problem, OverflowError) else 400)
            return
        mailbox = Mailbox()
        request = {"method": self.command, "path": self.path, "body": base64.urlsafe_b64encode(body).decode()}
        headers = {name: ",".join(self.headers.get_all(name, [])) for name in VERSION_HEADERS}
        _unanswered.add(mailbox)
        _events.put(({"request": {**request, "headers": headers}}, mailbox))
        head, _, content = mailbox.get().partition(b"\n")
        _unanswered.remove(mailbox)
        status, kind = head.decode().split()
        self.send_response(int(status))
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def _body(self) -> bytes:
        chunked = "Transfer-Encoding" in self.headers
        body = bytearray()
        while True:
            length = int(self.rfile.readline(32), 16) if chunked else int(self.headers["Content-Length"] or 0)
            if not 0 <= length <= MAX_REQUEST_BYTES - len(body):
                raise OverflowError
            body += self.rfile.read(length)
            if chunked:
                self.rfile.readline(2)
            if not (chunked and length):
                return bytes(body)


def _run_agent(script: str, port: int) -> None:
    variables = {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1", "OPENAI_API_KEY": "added-by-the-gateway"}
    variables |= {
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}",
        "ANTHROPIC_API_KEY": "added-by-the-gateway",
    }
    # A file and not a pipe, which would break under the agent's background jobs when the relay ends.
    with open(f"{script}.log", "a+b") as log:
        status = subprocess.call(
            ["/bin/bash", script], env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )
        log.seek(max(0, log.seek(0, os.SEEK_END) - OUTPUT_KEPT))
        output = log.read(OUTPUT_KEPT).decode(errors="replace")
    _events.put(({"exit": {"status": status, "output": output, "was_waiting": bool(_unanswered)}}, Mailbox()))


class _HostHandler(StreamRequestHandler):
    """Each connection brings the last request's response, if there was one, and takes the next event."""

    waiting = Mailbox()

    def handle(self) -> None:
        greeting, _, response = self.rfile.readline().partition(b" ")
        if greeting != GREETING.encode():  # a model that finds an open port may well try it
            return
        if response.strip():
            self.waiting.put(zlib.decompress(base64.b64decode(response)))
        try:
            event, _HostHandler.waiting = _events.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            event = {}
        self.wfile.write(json.dumps(event).encode())
        if "exit" in event:
            os._exit(0)  # this closes the connection, so the host never finds the relay still running


class _Server(ThreadingTCPServer):
    request_queue_size = 128


def _main(script: str) -> None:
    for_host, for_agent = _Server(("127.0.0.1", 0), _HostHandler), _Server(("127.0.0.1", 0), _AgentHandler)
    print(for_host.server_address[1], flush=True)
    if os.fork():
        os._exit(0)
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    for server in (for_host, for_agent):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    _run_agent(script, for_agent.server_address[1])
    threading.Event().wait()  # until the host has taken the news


if __name__ == "__main__":
    _main(sys.argv[1])
