"""Answers an agent's requests, outside the sandbox, with the run's model, key, meter and journal."""

import re

from probe_resume.pipeline.agents.actor_interface import GaveUp
from probe_resume.pipeline.agents.command_line.link import Request, Response
from probe_resume.pipeline.agents.command_line.recorder import Recorder
from probe_resume.pipeline.agents.command_line.screening import CONVERSATION, Forbidden, screen
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.interface import ContextOverflow, Rejected
from probe_resume.pipeline.agents.models.settings import ApiName
from probe_resume.pipeline.agents.tool_loop import MAX_CALLS
from probe_resume.pipeline.core.text import clip

_ROUTES: dict[str, ApiName] = {"/v1/chat/completions": "chat", "/v1/responses": "responses"}
_USAGE_CHUNK = re.compile(r'^data:.*"choices": ?\[\].*\n\r?\n', re.MULTILINE)


class Gateway:
    """For one round. Nothing of a request is passed on but its screened body: no path and no header."""

    def __init__(self, context: TrialContext, recorder: Recorder) -> None:
        self.last_failure: Exception | None = None  # of the latest request for a reply
        self._context = context
        self._recorder = recorder
        self._requests = 0
        self._notes: set[str] = set()

    def answer(self, request: Request) -> Response:
        """What ends the trial or the batch is raised here, so the agent cannot mistake it for a claim."""
        self._requests += 1
        if self._requests > MAX_CALLS:
            raise GaveUp("call_cap")
        route = request.path.partition("?")[0]
        if (request.method, route) == ("GET", "/v1/models"):
            model = {"id": self._context.settings.actor_model.name, "object": "model"}
            return Response(200, wire.dump({"object": "list", "data": [model]}))
        if request.method != "POST" or route not in _ROUTES:
            return self._error(404, "unknown_route", f"The gateway has no {request.method} {route}.")
        try:
            self.last_failure = None
            return self._complete(_ROUTES[route], request.body)
        except Forbidden as failure:
            self.last_failure = failure
            return self._error(400, "refused_by_gateway", f"The gateway refused a request: {failure}.")
        except ContextOverflow as failure:
            self.last_failure = failure
            return self._error(400, "context_length_exceeded", f"Over the maximum context length. {failure}")
        except Rejected as failure:
            self.last_failure = failure
            return self._error(400, "refused_by_provider", str(failure))

    def _complete(self, api: ApiName, content: bytes) -> Response:
        try:
            given = wire.parse(content.decode())
            screened = screen(api, given)
            wants_usage = (given.get("stream_options") or {}).get("include_usage")
        except wire.MALFORMED as error:
            raise Forbidden(f"its body is not the JSON that this API takes ({error!r})") from None
        if screened.dropped:
            self._note(f"The gateway left out of a request: {', '.join(sorted(screened.dropped))}.")
        answer = self._context.models["actor"].forward(api, screened.body, self._context.meter, "actor")
        self._recorder.saw(screened.body[CONVERSATION[api]], answer.reply)
        if answer.reply.refused:
            raise GaveUp("refused")
        if not answer.streamed:
            return Response(200, answer.body)
        # We always ask for the counts. Their chunk has no choices, which trips a reader that did not.
        stream = answer.body if wants_usage or api != "chat" else _USAGE_CHUNK.sub("", answer.body)
        return Response(200, stream, "text/event-stream")

    def _error(self, status: int, code: str, message: str) -> Response:
        self._note(message)
        error = {"message": clip(message, 1000), "type": "invalid_request_error", "code": code}
        return Response(status, wire.dump({"error": error}))

    def _note(self, text: str) -> None:
        if (text := clip(text, 1000)) not in self._notes:
            self._notes.add(text)
            self._context.transcript.add("actor", "note", text)
