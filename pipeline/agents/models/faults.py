"""Telling the provider's faults from the model's replies, and what each means for the request and the batch.

Wordings only choose the quickest remedy. An error in unknown words is `rejected` or an `outage`,
and neither is ever scored.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from probe_resume.pipeline.agents.models.interface import ProviderError, Reply
from probe_resume.pipeline.agents.models.wire import MALFORMED, Json, parse

Kind = Literal[
    # Tried again.
    "rate_limit",
    "outage",
    "crowded",  # a server's error that speaks of the context: others may be filling it, or we are
    "stall",
    "garbled",
    "empty",
    "unparsed",  # a tool call that came as text
    "refusal",
    # Left to the agent, which may shorten its conversation.
    "overflow",
    "too_large",
    "rejected",
    # The batch stops.
    "quota",
    "key",
    "model",
    "option",
    "api",
]

QUOTA = (
    "insufficient_quota|spend_limit|usage_limit_exceeded|api usage limits|credit_balance_exhausted"
    "|billing_hard_limit|billing_not_active|billing_error|budget_exceeded|credit balance is too low"
    "|insufficient balance"
)
OVERFLOW = (
    "exceed_context_size|string_above_max_length|context[ _](length|window|size|limit)"
    "|maximum (model|prompt) length|(prompt|input) is too long|exceeds the maximum number of tokens"
    r"|`inputs`( tokens \+ `max_new_tokens`)? must"
)
POLICY = "content[ _]filter|policy_violation|cyber_policy|bio_policy|usage polic|flagged"
BANNED = "account|terminated|suspended"  # such a breach of policy is not this request's
BAD_KEY = "invalid_api_key|api key not valid|incorrect api key"
BAD_MODEL = "model_not_found|not a valid model|invalid model"
BAD_OPTION = (
    "unsupported_parameter|unsupported_value|unknown_parameter|tool choice requires|not support tools"
)
NEEDS_RESPONSES = r"v1/responses|responses (api|endpoint)"


@dataclass(frozen=True)
class Fault:
    kind: Kind
    text: str
    retry_after: float | None = None
    status: int | None = None


def fault_of(error: ProviderError) -> Fault:
    status, words = read_error(error)
    line = one_line(words)
    if status is None:
        return Fault("outage", f"the connection failed: {line}")
    if status == 200 and not _error_in(error.body):
        return Fault("garbled", f"the reply cannot be read: {line}")
    kind = _classify(status, words.lower())
    if kind == "outage" and error.tokens:
        kind = "garbled"  # it was billed, so it gets few attempts
    return Fault(kind, f"HTTP {status}: {line}", error.retry_after, status)


def one_line(words: str) -> str:
    """An error's words, short and safe to show."""
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(words[:2000].split())[:400])


def _classify(status: int, words: str) -> Kind:
    """`status` is 200 for an error inside a successful response that names no status of its own."""
    rules: list[tuple[Kind, object]] = [
        ("quota", status == 402 or re.search(QUOTA, words)),
        ("too_large", status == 413 or "request too large" in words),
        ("rate_limit", status == 429 or "rate_limit" in words),
        ("overflow" if status < 500 else "crowded", re.search(OVERFLOW, words)),
        ("refusal", status < 500 and re.search(POLICY, words) and not re.search(BANNED, words)),
        ("api", status < 500 and re.search(NEEDS_RESPONSES, words) and re.search("supported|instead", words)),
        ("key", status in (401, 403) or re.search(BAD_KEY, words)),
        ("model", status in (404, 405) or (status < 500 and re.search(BAD_MODEL, words))),
        ("option", re.search(BAD_OPTION, words)),
        ("outage", status >= 500 or status in (200, 408, 409, 425, 499)),
    ]
    return next((kind for kind, applies in rules if applies), "rejected")


def read_error(error: ProviderError) -> tuple[int | None, str]:
    """The status and the error's own words. Its other fields may quote the conversation."""
    status = error.status
    words: list[str] = []
    found = _error_in(error.body) or _error_in(f'{{"error": {error.body}}}')
    with suppress(*MALFORMED):
        while found:
            code = found.get("code")
            if (status == 200 or words) and str(code).isdecimal() and 400 <= int(str(code)) < 600:
                status = int(str(code))
            details = found.get("details")
            named = details.get("error_code") if isinstance(details, dict) else None
            words += [str(each) for each in (code, found.get("type"), named, found.get("message")) if each]
            # OpenRouter passes on the provider's own error in here.
            raw = (found.get("metadata") or {}).get("raw")
            found = raw and (
                raw.get("error", raw) if isinstance(raw, dict) else _error_in(raw) or {"message": raw}
            )
    return status, " ".join(words) or error.body


def _error_in(body: str) -> Json | None:
    with suppress(*MALFORMED):
        if error := parse(body.strip().removeprefix("[").removesuffix("]"))["error"]:  # Gemini's is in a list
            return error if isinstance(error, dict) else {"message": error}
    return None


def is_empty(reply: Reply) -> bool:
    """No text and no call of any kind. To spend the length limit on reasoning is the model's doing."""
    said = reply.message
    if reply.cut_off and not (reply.tokens and reply.tokens.output == 0):
        return False
    acts = any("call_id" in item or item.get("type") == "compaction" for item in said.native)
    return not (said.text.strip() or said.calls or acts)


def spells_a_call(text: str, tools: Sequence[Json]) -> bool:
    """Whether the text has a tool's name, and one of its parameters as a key in some kind of markup."""
    for tool in tools:
        with suppress(*MALFORMED):
            tool = tool.get("function", tool)
            schema = tool.get("parameters") or tool["input_schema"]
            keys = "|".join(map(re.escape, schema["properties"]))
            if keys and tool["name"] in text and re.search(rf"""["'({{<>=] ?({keys})["'<>=:]""", text):
                return True
    return False


def texts_in(value: object, field: str = "content") -> Iterator[str]:
    """The text of a conversation in any API's form, without reasoning, which a server may rightly drop."""
    if isinstance(value, dict) and value.get("type") != "reasoning":
        for name, each in value.items():
            yield from texts_in(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each, field)
    elif isinstance(value, str) and field in ("content", "text", "output", "arguments"):
        yield value


class PromptGrowth:
    """Notices a server that cuts prompts in silence: the conversation grows, and its token count does not.

    A count may also fall because old reasoning was dropped, or a router chose another tokenizer. So it must
    stand still for three requests, or be too low for the text. A server that always gave it is not counting.
    """

    MOST_CHARACTERS_PER_TOKEN = 5
    LEAST_CONTEXT = 2000  # tokens

    def __init__(self) -> None:
        self._texts: Sequence[str] = ()
        self._peak = self._characters_at_peak = self._times_at_peak = 0
        self._has_grown = False

    def was_cut(self, texts: Sequence[str], tokens: int) -> bool:
        """`texts` are a request's, in order, and `tokens` is what the server counted in it."""
        continues = bool(self._texts) and texts[: len(self._texts)] == self._texts
        repeats, self._texts = len(texts) == len(self._texts), texts
        characters = sum(map(len, texts))
        if not continues or tokens > self._peak:
            self._has_grown |= continues
            self._peak, self._characters_at_peak, self._times_at_peak = tokens, characters, 1
            return False
        self._times_at_peak += tokens == self._peak and not repeats
        too_few = characters > self.MOST_CHARACTERS_PER_TOKEN * tokens
        if not (self._has_grown or (too_few and tokens >= self.LEAST_CONTEXT)):
            return False
        stands_still = self._times_at_peak >= 3 and characters - self._characters_at_peak >= 200
        return stands_still or (too_few and characters * self._peak > 1.3 * self._characters_at_peak * tokens)
