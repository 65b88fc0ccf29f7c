"""Getting one usable reply: every billed attempt is charged, and no failed one costs the agent time."""

import atexit
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models import wire
from probe_resume.pipeline.agents.models.address import Address
from probe_resume.pipeline.agents.models.backoff import Backoff, delay_after
from probe_resume.pipeline.agents.models.faults import Fault, Kind, classify, summary
from probe_resume.pipeline.agents.models.interface import (
    Answer,
    ContextOverflow,
    Message,
    Rejected,
    Reply,
    TooLate,
)
from probe_resume.pipeline.agents.models.prices import tokens_in, usage_of
from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.agents.models.transport import Received, Transport
from probe_resume.pipeline.core.errors import CapReached, HarnessFault
from probe_resume.pipeline.core.records import Agent, Usage

RATE_LIMIT_PATIENCE = 10  # times the patience with other faults: a rate limit is sure to pass
MOST_ATTEMPTS: dict[Kind, int] = {"stall": 3, "garbled": 6}  # these may each be billed
ABOUT_THE_ACCOUNT = (401, 402, 429)  # statuses that nothing in a request's body can bring about


class Endpoint:
    """Safe to share between threads."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._transport = Transport(address)
        self._backoff = Backoff()
        atexit.register(self._transport.close)

    def ask(
        self,
        settings: ModelSettings,
        api: wire.Api,
        payload: bytes,
        meter: Meter,
        agent: Agent,
        second_opinion: Callable[[], object] | None = None,
    ) -> Answer:
        """Raises what Model.reply raises.

        An agent's own request can provoke errors that look like the batch's. Then `second_opinion` makes
        a sound request, and the batch stops only if that fails too.
        """
        meter.check()
        asked_at = time.monotonic()
        failures: Counter[Kind] = Counter()
        lost: dict[Kind, float] = {}
        spent = Usage()
        # Whether a late reply is slow or stalled shows only by waiting, past the trial's end if need be.
        stall_seconds = min(settings.reply_timeout, meter.time_limit)
        while True:
            began = time.monotonic()
            with meter.paused():
                # A request that alone keeps failing slows down by itself, while the others go on.
                own_delay = delay_after(failures.total()) if failures else 0
                self._backoff.wait(
                    asked_at, own_delay, meter.account.check if meter.account else lambda: None
                )
            meter.check()
            sent_at = time.monotonic()
            received = self._transport.post(
                api.route, payload, stall_seconds, lambda: _check_in_flight(meter)
            )
            outcome, usage = (
                (received, None) if isinstance(received, Fault) else self._read(settings, api, received)
            )
            if usage:
                meter.charge(agent, usage)
                spent += usage
            if isinstance(outcome, Answer):
                self._backoff.succeeded()
                answer = outcome.model_copy(
                    update={"reply": outcome.reply.model_copy(update={"usage": spent})}
                )
                if not meter.seconds_left:
                    raise TooLate(answer)
                return answer

            meter.refund(time.monotonic() - sent_at)
            fault = outcome
            text = f"{settings.name} at {self._address.url}: {fault.text}"
            self._raise_if_final(settings, fault, text, second_opinion)
            if fault.kind != "garbled":
                self._backoff.failed(sent_at, fault.retry_after)
            failures[fault.kind] += 1
            lost[fault.kind] = lost.get(fault.kind, 0) + time.monotonic() - began
            patience = {"stall": meter.time_limit, "rate_limit": settings.patience * RATE_LIMIT_PATIENCE}
            too_long = lost[fault.kind] >= patience.get(fault.kind, settings.patience)
            if too_long or failures[fault.kind] == MOST_ATTEMPTS.get(fault.kind):
                waited = time.monotonic() - asked_at
                raise HarnessFault(
                    f"{text} (gave up at attempt {failures.total()}, after {waited:.0f} seconds)"
                )

    def _read(
        self, settings: ModelSettings, api: wire.Api, received: Received
    ) -> tuple[Answer | Fault, Usage | None]:
        body: wire.Json = {}
        reply = None
        if received.status == 200:
            with suppress(*wire.MALFORMED):
                body = (
                    api.assemble(wire.events(received.text))
                    if received.streamed
                    else wire.parse(received.text)
                )
                reply = None if body.get("error") else api.read(body)
        tokens = tokens_in(body)
        usage = usage_of(tokens, settings, self._address.url) if reply or tokens else None
        if reply:
            return Answer(reply=reply, body=received.text, streamed=received.streamed), usage

        text = wire.dump(body) if body.get("error") else received.text
        if received.status == 200 and not body.get("error"):
            return Fault("garbled", f"the reply cannot be read: {summary(text)}"), usage
        kind = classify(received.status, text)
        if kind == "refusal":
            refusal = Reply(
                message=Message(role="assistant", text=summary(text)), usage=Usage(), refused=True
            )
            return Answer(reply=refusal), usage
        if kind == "outage" and usage:
            kind = "garbled"
        return Fault(
            kind, f"HTTP {received.status}: {summary(text)}", received.retry_after, received.status
        ), usage

    def _raise_if_final(
        self, settings: ModelSettings, fault: Fault, text: str, second_opinion: Callable[[], object] | None
    ) -> None:
        variable = settings.key_variable
        remedies: dict[Kind, str] = {
            "quota": "The quota is spent.",
            "key": f"The key in {variable} was refused."
            if self._address.key
            else f"Set {variable} to a key.",
            "model": "Check the model's name, the API, and the URL, which usually ends in /v1.",
            "option": "Check the model's options and the API.",
        }
        if fault.kind in remedies:
            if second_opinion and fault.status not in ABOUT_THE_ACCOUNT:
                second_opinion()
                raise Rejected(text)
            raise self._backoff.stop(f"{remedies[fault.kind]} {text}")
        if fault.kind == "overflow":
            raise ContextOverflow(text)
        if fault.kind == "rejected":
            raise Rejected(text)
        if (fault.retry_after or 0) > settings.patience * RATE_LIMIT_PATIENCE:
            raise self._backoff.stop(
                f"The provider asks for a wait of {fault.retry_after:.0f} seconds. {text}"
            )


def _check_in_flight(meter: Meter) -> None:
    """Ctrl-C abandons a request. The cost cap does not: it will be billed, so it must be counted and kept."""
    if meter.account:
        with suppress(CapReached):
            meter.account.check()
