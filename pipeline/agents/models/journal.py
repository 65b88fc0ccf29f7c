"""Replies that were paid for, kept so that a trial that is run again does not pay twice."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from probe_resume.pipeline.agents.meter import Meter, OutOfTime
from probe_resume.pipeline.agents.models.interface import Answer, Message, Model, Reply, Tool, TooLate
from probe_resume.pipeline.agents.models.settings import ApiName
from probe_resume.pipeline.agents.models.wire import Json
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Agent

# What differs between two runs of the same commands, and tells a model nothing.
_INCIDENTAL = re.compile(
    r"""
      (?<![\d.]) (?:\d+m)? \d+(?:\.\d+)? \ ? (?:seconds?|secs?|ms|s)\b (?:\ \(\d+:\d\d:\d\d\))?
    | ^=+ | (?<=\ )=+$          # pytest pads its last line, which holds a duration, to a fixed width
    | \ at\ 0x[0-9a-f]{8,16}    # where a Python object happened to lie
    | ^Chunk\ ID:\ \w+ | "chunk_id":"\w+","wall_time_seconds":[\d.e-]+ | <current_date>[\d-]+  # Codex CLI's
    """,
    re.VERBOSE | re.MULTILINE,
)
_LABELS = ("id", "prompt_cache_key")  # in an agent's own request: often random, and not shown to the model


class _Entry(Plain):
    request: str
    seconds: float
    answer: Answer


class _Journal:
    """One agent's file, for one attempt at a trial: each reply in it is given back at most once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unused: defaultdict[str, deque[_Entry]] = defaultdict(deque)
        self._hashes: dict[str, bytes] = {}  # the last request's, which the next mostly repeats
        with suppress(FileNotFoundError), path.open("r+b") as file:
            for line in file:
                if not line.endswith(b"\n"):  # torn, and would spoil the next line too
                    file.truncate(file.tell() - len(line))
                    break
                with suppress(ValidationError):
                    entry = _Entry.model_validate_json(line)
                    self._unused[entry.request].append(entry)

    def answer(self, request: Sequence[str], ask: Callable[[], Answer], meter: Meter, agent: Agent) -> Answer:
        """The recorded answer to the request made of these texts, or else a new one from `ask`."""
        identity = self._identify(request)
        if recorded := self._unused.get(identity):
            meter.check()
            entry = recorded.popleft()
            meter.recall(agent, entry.answer.reply.usage, entry.seconds)
            if not meter.seconds_left:
                raise OutOfTime
            return entry.answer
        began = meter.seconds
        try:
            answer = ask()
        except TooLate as late:
            self._keep(_Entry(answer=late.answer, request=identity, seconds=meter.seconds - began))
            raise
        self._keep(_Entry(answer=answer, request=identity, seconds=meter.seconds - began))
        return answer

    def _keep(self, entry: _Entry) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(entry.model_dump_json(exclude_defaults=True) + "\n")

    def _identify(self, request: Sequence[str]) -> str:
        known = self._hashes
        self._hashes = {text: known.get(text) or _hash(text) for text in request}
        return hashlib.sha256(b"".join(self._hashes[text] for text in request)).hexdigest()


def _hash(text: str) -> bytes:
    return hashlib.sha256(_INCIDENTAL.sub("\0", text).encode(errors="replace")).digest()


class Journaled:
    """A Model. Make a new one for each attempt at a trial."""

    def __init__(self, model: Model, path: Path) -> None:
        self._model = model
        self._journal = _Journal(path)

    def reply(self, messages: Sequence[Message], tools: Sequence[Tool], meter: Meter, agent: Agent) -> Reply:
        request = [tool.model_dump_json() for tool in tools]
        for message in messages:
            request += [message.role, message.text, message.call_id or ""]
            request += [text for call in message.calls for text in (call.id, call.name, call.arguments)]

        def ask() -> Answer:
            return Answer(reply=self._model.reply(messages, tools, meter, agent))

        return self._journal.answer(request, ask, meter, agent).reply

    def forward(self, api: ApiName, body: Json, meter: Meter, agent: Agent) -> Answer:
        return self._journal.answer(
            [api, *_texts_in(body)], lambda: self._model.forward(api, body, meter, agent), meter, agent
        )


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name in sorted(value.keys() - _LABELS):
            yield name
            yield from _texts_in(value[name])
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    else:
        yield str(value)
