"""The built-in client. It sends one request, in any of the three APIs, and reads what comes back."""

import atexit
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, Literal, cast

from probe_resume.pipeline.agents.models import chat, messages, wire
from probe_resume.pipeline.agents.models.faults import NEEDS_RESPONSES, read_error
from probe_resume.pipeline.agents.models.interface import Answer, Message, ProviderError, Reply, Tool
from probe_resume.pipeline.agents.models.responses import RESPONSES
from probe_resume.pipeline.agents.models.settings import (
    ANTHROPIC_URL,
    Address,
    ApiName,
    ModelSettings,
    address_of,
    api_of,
)
from probe_resume.pipeline.agents.models.wire import Json

APIS: dict[ApiName, wire.Api] = {"chat": chat.CHAT, "responses": RESPONSES, "messages": messages.MESSAGES}
CONNECT_SECONDS = 15.0
MAX_REPLY_BYTES = 128 * 2**20  # the longest replies, streamed a token at a time, are a quarter of this

# What a model's endpoint may ask of our requests, and how it says so. A refused request is not billed.
Change = Literal["the Responses API", "no reasoning summary", "a thinking budget", "no cache marks"]
_CHANGES: dict[Change, tuple[ApiName, str]] = {
    "the Responses API": ("chat", NEEDS_RESPONSES),
    "no cache marks": ("chat", "cache_control"),
    "no reasoning summary": ("responses", "summar(y|ies)"),
    "a thinking budget": ("messages", "adaptive|effort parameter"),
}

_asked_for: dict[tuple[Address, str], set[Change]] = {}
_log = logging.getLogger(__name__)
_lock = threading.Lock()


class HttpClient:
    """A ModelClient. All clients of one URL and key share their connections."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._api = cast(ApiName, api_of(settings))
        self._address = address_of(settings)
        self._is_claude = "claude" in settings.name.lower()
        self._changes = _asked_for.setdefault((self._address, settings.name), set())
        self._sdk(self._api)  # it is slow to import, and no trial's clock runs yet

    def send(self, messages: Sequence[Message], tools: Sequence[Tool], timeout: float) -> Reply:
        prefix = None
        if self._is_claude or self._api == "messages":
            messages, prefix = _with_valid_thinking(messages, tools)

        def request() -> tuple[ApiName, Json]:
            api = "responses" if "the Responses API" in self._changes else self._api
            return api, APIS[api].request(messages, tools) | self._options_for(api)

        reply = self._exchange(request, {}, timeout).reply
        if prefix and reply.message.native:
            message = reply.message.model_copy(update={"native": (*reply.message.native, prefix)})
            return reply.model_copy(update={"message": message})
        return reply

    def forward(self, api: ApiName, body: Json, timeout: float) -> Answer:
        """For a request that an agent wrote. The run's options win."""
        body = dict(body)
        headers = body.pop("extra_headers", {})
        if isinstance(thinking := body.get("thinking"), dict) and thinking.get("display") == "omitted":
            body["thinking"] = thinking | {"display": "summarized"}  # it costs the same, and can be recorded
        body |= {name: value for name, value in self._options_for(api).items() if name != "stream"}
        return self._exchange(lambda: (api, body), headers, timeout)

    def _options_for(self, api: ApiName) -> Json:
        """The run's options are in the words of its own API, and Messages shares none with the others."""
        if (api == "messages") != (self._api == "messages"):
            return {}
        options = self._settings.options
        return _for_responses(options) if (self._api, api) == ("chat", "responses") else options

    def _exchange(
        self, request: Callable[[], tuple[ApiName, Json]], headers: Mapping[str, str], timeout: float
    ) -> Answer:
        def complete() -> tuple[ApiName, Json]:
            api, body = request()
            return api, self._completed(api, body)

        while True:
            api, body = complete()
            try:
                return self._post(api, body, headers, timeout)
            except ProviderError as error:
                status, words = read_error(error)
                for change, (where, pattern) in _CHANGES.items():
                    asked = status in (400, 404, 422) and where == api and re.search(pattern, words.lower())
                    if asked and change not in self._changes:
                        self._changes.add(change)
                        _log.warning("The endpoint of %s asks for %s.", self._settings.name, change)
                if complete() == (api, body):
                    raise

    def _completed(self, api: ApiName, body: Json) -> Json:
        """With the run's model and effort, and with cache marks where they are needed and there are none."""
        effort = self._settings.effort
        body = body | {"model": self._settings.name}
        if api == "messages":
            body = messages.with_effort(body, effort, by_budget="a thinking budget" in self._changes)
            return body if wire.holds(body, "cache_control") else messages.with_cache_marks(body)
        if api == "responses":
            if effort:
                readable = effort != "none" and "no reasoning summary" not in self._changes
                summary = {"summary": "auto"} if readable else {}
                body["reasoning"] = summary | (body.get("reasoning") or {}) | {"effort": effort}
            return body
        if effort:
            body["reasoning_effort"] = effort
        if body.get("stream"):  # a streamed reply has token counts only on request
            body["stream_options"] = {"include_usage": True}
        takes_marks = self._is_claude and "no cache marks" not in self._changes
        return chat.with_cache_marks(body) if takes_marks and not wire.holds(body, "cache_control") else body

    def _post(self, api: ApiName, body: Json, headers: Mapping[str, str], timeout: float) -> Answer:
        status, text, received = self._transfer(api, wire.dump(body).encode(), headers, timeout)
        if status != 200:
            raise ProviderError(status, text, retry_after(received.get("retry-after")))
        streamed = "event-stream" in received.get("content-type", "")
        whole: Json = {}
        reply = error = None
        with suppress(*wire.MALFORMED):
            whole = APIS[api].assemble(wire.events(text)) if streamed else wire.parse(text)
            error = whole.get("error") or (whole.get("choices") or [{}])[0].get("error")
            reply = None if error else APIS[api].read(whole)
        tokens = wire.tokens_in(whole, received.get("x-litellm-response-cost"))
        if reply is None:
            raise ProviderError(200, wire.dump({"error": error}) if error else text, tokens=tokens)
        effort = reply.effort or APIS[api].effort_of(body)
        # llama.cpp's Responses API calls a reply complete even where the limit cut it off.
        filled = tokens is not None and tokens.output == body.get("max_output_tokens")
        known = {"tokens": tokens, "effort": effort and str(effort), "cut_off": reply.cut_off or filled}
        return Answer(reply=reply.model_copy(update=known), body=text, streamed=streamed)

    def _transfer(
        self, api: ApiName, payload: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, str, Mapping[str, str]]:
        """Bytes in and out: the SDKs' typed methods walk the whole conversation in Python on every turn."""
        import httpx2

        deadline = time.monotonic() + timeout
        options = {"timeout": httpx2.Timeout(timeout + 1, connect=CONNECT_SECONDS), "headers": headers}
        content = bytearray()
        try:
            response = self._sdk(api).post(
                APIS[api].route, cast_to=httpx2.Response, content=payload, stream=True, options=options
            )
            with closing(response):
                for chunk in response.iter_bytes():
                    content += chunk
                    if time.monotonic() > deadline + 1 or len(content) > MAX_REPLY_BYTES:
                        return 200, "the reply had no end", {}
        except Exception as error:  # each SDK has its own classes, and a stream raises those of httpx
            response = getattr(error, "response", None)
            if response is None:
                raise ProviderError(None, repr(error.__cause__ or error)) from error
            content += response.content
        text = self._address.without_key(content.decode(errors="replace"))
        return response.status_code, text, response.headers

    def _sdk(self, api: ApiName) -> Any:
        with _lock:
            return _open_sdk(self._address, api == "messages")


@cache
def _open_sdk(address: Address, for_messages: bool) -> Any:
    # The SDKs insist on a key, or look for one elsewhere. Their retries know nothing of the trial's clock.
    # Left to make their own HTTP client, they give it a finalizer that can print a traceback at exit.
    options: dict[str, Any] = {"api_key": address.key or "none", "max_retries": 0}
    sdk: Any
    if for_messages:
        import anthropic

        # The SDK sends the key as a bearer token, and some other servers read only this header.
        headers = {} if address.url == ANTHROPIC_URL else {"X-Api-Key": options["api_key"]}
        url = address.url.removesuffix("/v1")
        sdk = anthropic.Anthropic(
            base_url=url, default_headers=headers, http_client=anthropic.DefaultHttpxClient(), **options
        )
    else:
        import openai

        sdk = openai.OpenAI(base_url=address.url, http_client=openai.DefaultHttpxClient(), **options)
    atexit.register(sdk.close)
    return sdk


def _with_valid_thinking(history: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], Json]:
    """Claude refuses thinking that comes back after anything before it has changed, as on shortening.

    So each reply keeps a hash of its request, which is returned too, and loses its thinking if that differs.
    """
    running = hashlib.sha256("".join(tool.model_dump_json() for tool in tools).encode())
    valid = []
    for message in history:
        if message.native and message.native[-1].get("type") == "prefix":
            *native, prefix = message.native
            unchanged = prefix["sha256"] == running.hexdigest()
            message = message.model_copy(update={"native": tuple(native) if unchanged else ()})
        valid.append(message)
        running.update(repr((message.role, message.text, message.calls)).encode(errors="replace"))
    return valid, {"type": "prefix", "sha256": running.hexdigest()}


def _for_responses(options: Json) -> Json:
    """Options that were given for Chat Completions, under the names that Responses has for them."""
    renamed = dict(options)
    for name in options.keys() & {"max_tokens", "max_completion_tokens"}:
        renamed["max_output_tokens"] = renamed.pop(name)
    if "reasoning_effort" in options:
        renamed["reasoning"] = {"effort": renamed.pop("reasoning_effort")}
    return renamed


def retry_after(header: str | None) -> float | None:
    """Seconds to wait, from a number or a date."""
    with suppress(ValueError, TypeError):
        return max(0.0, float(header or ""))
    with suppress(ValueError, TypeError):
        return max(0.0, parsedate_to_datetime(header or "").timestamp() - time.time())
    return None
