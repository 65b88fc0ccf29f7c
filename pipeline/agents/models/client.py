"""A model behind an OpenAI-compatible endpoint."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.address import Address, address_of, api_of
from probe_resume.pipeline.agents.models.chat import CHAT
from probe_resume.pipeline.agents.models.interface import Answer, Message, Model, Reply, Tool
from probe_resume.pipeline.agents.models.prices import Tokens, cost_of
from probe_resume.pipeline.agents.models.responses import RESPONSES
from probe_resume.pipeline.agents.models.settings import ApiName, ModelSettings
from probe_resume.pipeline.core.records import Agent

if TYPE_CHECKING:
    from probe_resume.pipeline.agents.models.endpoint import Endpoint

APIS: dict[ApiName, wire.Api] = {"chat": CHAT, "responses": RESPONSES}

_endpoints: dict[Address, "Endpoint"] = {}
_lock = threading.Lock()


def connect(settings: ModelSettings) -> Model:
    """Cheap after the first call. All models at one URL and key share connections and back-off."""
    return _Client(settings, APIS[api_of(settings)], _endpoint_for(settings))


def _endpoint_for(settings: ModelSettings) -> "Endpoint":
    address = address_of(settings)
    with _lock:
        from probe_resume.pipeline.agents.models.endpoint import Endpoint  # the SDK is slow to import

        if address not in _endpoints:
            _endpoints[address] = Endpoint(address)
        cost_of(Tokens(input=1, output=1), settings, address.url)  # loads the table, off any trial's clock
        return _endpoints[address]


@dataclass(frozen=True)
class _Client:
    settings: ModelSettings
    api: wire.Api
    endpoint: "Endpoint"

    def reply(self, messages: Sequence[Message], tools: Sequence[Tool], meter: Meter, agent: Agent) -> Reply:
        payload = self._payload(self.api, self.api.request(messages, tools) | self.settings.options)
        reply = self.endpoint.ask(self.settings, self.api, payload, meter, agent).reply
        # llama.cpp's Responses API calls a reply complete even where the limit cut it off.
        if reply.usage.output_tokens == self.settings.options.get("max_output_tokens"):
            return reply.model_copy(update={"cut_off": True})
        return reply

    def forward(self, api: ApiName, body: wire.Json, meter: Meter, agent: Agent) -> Answer:
        def second_opinion() -> None:
            self.reply([Message(role="user", text="Reply with OK.")], [], meter, agent)

        # The run's options win, but for the form of the response, which the agent has to read.
        options = {name: value for name, value in self.settings.options.items() if name != "stream"}
        payload = self._payload(APIS[api], body | options)
        return self.endpoint.ask(self.settings, APIS[api], payload, meter, agent, second_opinion)

    def _payload(self, api: wire.Api, body: wire.Json) -> bytes:
        body = body | {"model": self.settings.name}
        if api is CHAT and body.get("stream"):  # a streamed chat reply has token counts only on request
            body["stream_options"] = {"include_usage": True}
        return wire.dump(body).encode()
