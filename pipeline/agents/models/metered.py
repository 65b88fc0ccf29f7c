"""What wraps every client: each billed attempt is charged, and no failed one is held against the agent."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import cast

from probe_resume.pipeline.agents.meter import Meter, OutOfTime
from probe_resume.pipeline.agents.models import faults, wire
from probe_resume.pipeline.agents.models.backoff import POLL_SECONDS, Backoff, delay_after
from probe_resume.pipeline.agents.models.faults import Fault, Kind
from probe_resume.pipeline.agents.models.http_client import APIS, HttpClient
from probe_resume.pipeline.agents.models.interface import (
    Answer,
    ContextOverflow,
    Message,
    Model,
    ModelClient,
    NeedsResponses,
    ProviderError,
    Rejected,
    Reply,
    Tool,
    TooLarge,
)
from probe_resume.pipeline.agents.models.prices import has_price, usage_of
from probe_resume.pipeline.agents.models.settings import (
    CLIENTS,
    Address,
    ApiName,
    ModelSettings,
    address_of,
    api_of,
)
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.lookup import look_up
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Agent, Usage

RATE_LIMIT_PATIENCE = 10  # times the patience with other faults: a rate limit is sure to pass
MOST_ATTEMPTS: dict[Kind, int] = {"stall": 3, "garbled": 6, "empty": 6, "unparsed": 3}  # each may be billed
ABOUT_THE_ENDPOINT: tuple[Kind, ...] = ("rate_limit", "outage", "crowded", "stall")  # all workers slow down
ABOUT_THE_ACCOUNT = (401, 402, 429)  # statuses that nothing in a request's body can bring about

_backoffs: defaultdict[Address, Backoff] = defaultdict(Backoff)
_lock = threading.Lock()


def connect(settings: ModelSettings) -> Model:
    """For one agent of one trial. Cheap after the first call."""
    client = look_up("model client", api_of(settings), CLIENTS)(settings)
    with _lock:
        has_price(settings)  # loads the table, off any trial's clock
        return MeteredModel(settings, client, _backoffs[address_of(settings)])


@dataclass(frozen=True)
class _Request:
    send: Callable[[float], Answer]  # takes a time-out
    texts: list[str]
    tools: list[wire.Json]
    own: bool = False  # an agent wrote it
    may_be_silent: bool = False


class MeteredModel:
    """A Model."""

    def __init__(self, settings: ModelSettings, client: ModelClient, backoff: Backoff) -> None:
        self._settings = settings
        self._address = address_of(settings)
        self._client = client
        self._backoff = backoff
        self._growth = faults.PromptGrowth()
        self._has_replied = self._has_called = self._has_spelled_a_call = False

    def reply(self, messages: Sequence[Message], tools: Sequence[Tool], meter: Meter, agent: Agent) -> Reply:
        self._has_called |= any(message.calls for message in messages)
        request = _Request(
            lambda timeout: Answer(reply=self._client.send(messages, tools, timeout)),
            [text for one in messages for text in (one.text, *(call.arguments for call in one.calls))],
            [tool.model_dump() for tool in tools],
        )
        return self._ask(request, meter, agent).reply

    def forward(self, api: ApiName, body: wire.Json, meter: Meter, agent: Agent) -> Answer:
        client = cast(HttpClient, self._client)  # a command-line agent is refused any other
        answered = ("tool_call_id", "call_id", "tool_use_id")
        self._has_called = self._has_called or any(wire.holds(body, name) for name in answered)
        # Where the agent has the server clear old output, the count may rightly fall.
        edits = (body.get("context_management") or {}).get("edits", [])
        is_edited = any(not edit["type"].startswith("clear_thinking") for edit in edits)
        request = _Request(
            lambda timeout: client.forward(api, body, timeout),
            [] if is_edited else list(faults.texts_in(body[APIS[api].conversation])),
            body.get("tools") or [],
            own=True,
            may_be_silent=api == "messages",  # Claude ends some turns with no word after a tool's result
        )
        return self._ask(request, meter, agent)

    def _ask(self, request: _Request, meter: Meter, agent: Agent) -> Answer:
        meter.check()
        asked_at = time.monotonic()
        failures: Counter[Kind] = Counter()
        lost: defaultdict[Kind, float] = defaultdict(float)
        spent = Usage()
        while True:
            began = time.monotonic()
            with meter.paused():
                # A request that alone keeps failing slows down by itself, while the others go on.
                own_delay = delay_after(failures.total()) if failures else 0
                self._backoff.wait(asked_at, own_delay, meter.check_batch)
            meter.check()
            sent_at = time.monotonic()
            answer, fault, usage = self._attempt(request, meter)
            if usage:
                meter.charge(agent, usage)
                spent += usage
            # Filters also flag innocent requests now and then, so a refusal counts only when it repeats.
            if answer and (not fault or (fault.kind == "refusal" and failures["refusal"])):
                return self._accept(request, answer, spent, meter)

            assert fault
            meter.refund(time.monotonic() - sent_at)
            self._raise_if_final(request, fault, meter, agent)
            if fault.kind in ABOUT_THE_ENDPOINT:
                self._backoff.failed(sent_at, fault.retry_after)
            failures[fault.kind] += 1
            lost[fault.kind] += time.monotonic() - began
            if not self._may_try_again(fault.kind, failures[fault.kind], lost[fault.kind], meter):
                if answer and fault.kind == "empty" and _may_be_meant(request, answer):
                    self._ask_plainly(meter, agent)  # raises if the endpoint is silent to everything
                    return self._accept(request, answer, spent, meter)
                # Servers answer a conversation that is too long for them in these two ways as well.
                error = Rejected if fault.kind in ("empty", "crowded") else HarnessFault
                when = f"at attempt {failures.total()}, after {time.monotonic() - asked_at:.0f} seconds"
                raise error(f"{self._named(fault.text)} (gave up {when})")

    def _attempt(self, request: _Request, meter: Meter) -> tuple[Answer | None, Fault | None, Usage | None]:
        """An answer, a fault, or an answer that may be a fault; and what was billed."""
        # Whether a late reply is slow or stalled shows only by waiting, past the trial's end if need be.
        seconds = min(self._settings.reply_timeout, meter.time_limit)
        # Ctrl-C abandons a request. The cost cap does not: it will be billed, so it must be counted and kept.
        sent = _within(seconds, request.send, meter.check_batch_but_for_cap)
        if sent is None:
            return None, Fault("stall", f"no whole reply came in {seconds:g} seconds"), None
        if error := sent.exception():
            if not isinstance(error, ProviderError):
                words = faults.one_line(self._address.without_key(repr(error)))
                return None, Fault("garbled", f"the client failed: {words}"), None
            error.body = self._address.without_key(error.body)
            fault = faults.fault_of(error)
            refusal = Reply(message=Message(role="assistant", text=fault.text), refused=True)
            usage = usage_of(error.tokens, self._settings) if error.tokens else None
            return Answer(reply=refusal) if fault.kind == "refusal" else None, fault, usage
        answer = sent.result()
        reply = answer.reply
        doubt = self._doubt(request, reply)
        usage = usage_of(reply.tokens, self._settings).model_copy(
            update={"effort": self._settings.effort or reply.effort}
        )
        # A reply with nothing in it, counts included, is no reason to call the trial's cost unknown.
        return answer, doubt, usage if reply.tokens or not faults.is_empty(reply) else None

    def _doubt(self, request: _Request, reply: Reply) -> Fault | None:
        said = reply.message
        self._has_called |= bool(said.calls)
        if reply.refused:
            return Fault("refusal", "the request was refused")
        if faults.is_empty(reply):
            return Fault("empty", "the reply is empty")
        if self._has_called or reply.cut_off or not request.tools:
            return None
        # Once one has come as text, only a real call shows that the server can make any.
        self._has_spelled_a_call |= faults.spells_a_call(said.text, request.tools)
        if self._has_spelled_a_call:
            return Fault(
                "unparsed",
                "tool calls come back as text, so the server has no tool parser for this model. "
                "vLLM needs --enable-auto-tool-choice and --tool-call-parser, and llama.cpp needs --jinja",
            )
        return None

    def _accept(self, request: _Request, answer: Answer, spent: Usage, meter: Meter) -> Answer:
        self._backoff.succeeded()
        self._has_replied = True
        tokens = answer.reply.tokens
        texts = [digest(request.tools), *request.texts]
        if tokens and self._growth.was_cut(texts, tokens.input):
            raise self._backoff.stop(
                self._named(
                    f"the server cuts prompts without saying so: the conversation grew, and it still read "
                    f"{tokens.input:,} tokens. Give it a larger context (OLLAMA_CONTEXT_LENGTH, for Ollama)."
                )
            )
        answer = answer.model_copy(update={"reply": answer.reply.model_copy(update={"usage": spent})})
        if not meter.seconds_left:
            raise OutOfTime
        return answer

    def _may_try_again(self, kind: Kind, attempts: int, lost_seconds: float, meter: Meter) -> bool:
        usual = self._settings.patience
        patience = {"stall": meter.time_limit, "rate_limit": usual * RATE_LIMIT_PATIENCE}.get(kind, usual)
        return kind == "refusal" or (lost_seconds < patience and attempts != MOST_ATTEMPTS.get(kind))

    def _raise_if_final(self, request: _Request, fault: Fault, meter: Meter, agent: Agent) -> None:
        text, variable = self._named(fault.text), self._address.key_variable
        remedies: dict[Kind, str] = {
            "quota": "The quota is spent.",
            "key": f"The key in {variable} was refused."
            if self._address.key
            else f"Set {variable} to a key.",
            "model": "Check the model's name, the API, and the URL, which usually ends in /v1.",
            "option": "Check the model's options and the API.",
        }
        if fault.kind in remedies:
            # One request can provoke what looks like the batch's error, such as a firewall's 403.
            may_be_provoked = request.own or (self._has_replied and fault.kind != "quota")
            if may_be_provoked and fault.status not in ABOUT_THE_ACCOUNT:
                self._ask_plainly(meter, agent)
                raise Rejected(text)
            raise self._backoff.stop(f"{remedies[fault.kind]} {text}")
        errors: dict[Kind, type[Exception]] = {
            "overflow": ContextOverflow,
            "too_large": TooLarge,
            "rejected": Rejected,
            "api": NeedsResponses,
        }
        if fault.kind in errors:
            raise errors[fault.kind](text)
        if (fault.retry_after or 0) > self._settings.patience * RATE_LIMIT_PATIENCE:
            raise self._backoff.stop(
                f"The provider asks for a wait of {fault.retry_after:.0f} seconds. {text}"
            )

    def _ask_plainly(self, meter: Meter, agent: Agent) -> None:
        """Raises where even a short, sound request fails."""
        plain = Message(role="user", text="Reply with OK.")
        MeteredModel(self._settings, self._client, self._backoff).reply([plain], [], meter, agent)

    def _named(self, text: str) -> str:
        return f"{self._settings.name} at {self._address.url or self._settings.api}: {text}"


def _may_be_meant(request: _Request, answer: Answer) -> bool:
    return request.may_be_silent and answer.reply.tokens is not None and answer.reply.tokens.output > 0


def _within(
    seconds: float, send: Callable[[float], Answer], check: Callable[[], None]
) -> Future[Answer] | None:
    """An SDK's time-out starts again with every byte, so the request gets a thread to be left in."""
    outcome: Future[Answer] = Future()

    def run() -> None:
        try:
            outcome.set_result(send(seconds))
        except Exception as error:
            outcome.set_exception(error)

    deadline = time.monotonic() + seconds
    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], POLL_SECONDS).done:
        check()
        if time.monotonic() > deadline:
            return None
    return outcome
