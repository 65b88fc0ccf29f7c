"""What someone's own actor or critic, written in Python, is given: a Job and shells."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, cast

from probe_resume.pipeline.agents.actors.interface import GaveUp
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.models.interface import Message, Tool
from probe_resume.pipeline.agents.shortening import Stubs, ask_with_stubs
from probe_resume.pipeline.agents.tools.arguments import MAX_ARGUMENTS
from probe_resume.pipeline.agents.tools.console import Console
from probe_resume.pipeline.agents.tools.loop import MAX_CALLS
from probe_resume.pipeline.agents.user_code.thread import UserThread
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.lookup import look_up
from probe_resume.pipeline.core.records import Agent, AuditedCheck, Event, Usage
from probe_resume.pipeline.sandbox.interface import MAX_OUTPUT_BYTES, CommandResult

MAX_STEPS = 2 * MAX_CALLS  # a reply and a command for each of the built-in actor's calls


class Job:
    """What a Python actor or critic is given at the start of a trial."""

    def __init__(self, context: TrialContext, thread: UserThread, agent: Agent) -> None:
        self.statement = context.statement
        self.workdir = context.workdir
        self.ways_to_test = context.ways_to_test
        # For a critic, and new at each claim.
        self.trajectory: tuple[Event, ...] = ()
        self.earlier_checks: tuple[AuditedCheck, ...] = ()
        self._context = context
        self._thread = thread
        self._agent: Agent = agent
        self._stubs = Stubs()
        self._is_in_once = False

    @property
    def seconds_left(self) -> float:
        return self._context.meter.seconds_to_tell

    @property
    def turns_left(self) -> int | None:
        return self._context.turns_left

    @property
    def tokens_left(self) -> int | None:
        return self._context.tokens_left

    def ask(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Message:
        """The next message from the run's model: metered, capped, retried and recorded."""
        checked = [Message.model_validate(each) for each in messages]
        offered = [Tool.model_validate(each) for each in tools]
        # The agent's own thread asks in the same order when a trial is continued. Others may not.
        question = str(len(checked)) if self._thread.is_current() else repr(checked)

        def ask() -> Message:
            told = []
            if news := self._context.news_for(self._agent):
                self._context.transcript.add(self._agent, "prompt", news)
                told.append(Message(role="user", text=news))
            reply = ask_with_stubs(
                lambda sent: self._context.ask(self._agent, [*sent, *told], offered, question),
                checked,
                self._stubs,
            )
            if reply.refused:
                raise GaveUp("refused")
            return reply.message

        return self._thread.request(ask)

    def charge(self, cost_usd: float | None, input_tokens: int = 0, output_tokens: int = 0) -> None:
        """Count a reply that the agent got by itself. It stops here if that reaches a cap."""
        if not all(amount >= 0 for amount in (cost_usd or 0, input_tokens, output_tokens)):
            raise ValueError("a cost or a count of tokens must be zero or more")
        usage = Usage(replies=1, input_tokens=input_tokens, output_tokens=output_tokens, cost_usd=cost_usd)

        def charge() -> None:
            self._context.checkpoints.stop_recalling()  # this reply is new, and so may be all that follows
            self._context.meter.charge(self._agent, usage)
            had_a_turn = self.turns_left != 0
            self._context.transcript.add(self._agent, "reply", usage=usage)
            if not self._is_in_once:  # where the reply has yet to be kept
                self._context.check_budget(None if had_a_turn else self._agent)

        self._thread.request(charge)

    def once(self, call: Callable[[], Any]) -> Any:
        """The result of `call`, as JSON gives it back. A continued trial gets it without calling again."""
        checkpoints = self._context.checkpoints

        def recall() -> list[Any]:
            self._context.check_budget(self._agent)
            if not (earlier := checkpoints.recall("once")):
                checkpoints.save()
            return earlier

        if earlier := self._thread.request(recall):
            return earlier[0]
        self._is_in_once = True
        try:
            text = json.dumps(call())
        finally:
            self._is_in_once = False
        self._thread.request(lambda: checkpoints.keep("once", json.loads(text)))
        return json.loads(text)


def import_agent(name: str, role: Literal["agent", "critic"] = "agent") -> Callable[[Job], Any]:
    found = look_up(role, name)
    method = "work(shell, feedback)" if role == "agent" else "judge(candidate, initial)"
    if isinstance(found, type) and not hasattr(found, method.partition("(")[0]):
        raise InputError(f"The {role} {name} has no method {method}.")
    try:
        with suppress(ValueError):  # some callables have no signature
            inspect.signature(found).bind("job")
    except TypeError:
        raise InputError(f"The {role} {name} must be a class or function that takes a Job.") from None
    return cast(Callable[[Job], Any], found)


class UserShell:
    def __init__(self, console: Console, thread: UserThread) -> None:
        self._console = console
        self._thread = thread

    def run(self, command: str, timeout: float, max_output: int = MAX_OUTPUT_BYTES) -> CommandResult:
        if not (isinstance(command, str) and isinstance(max_output, int) and timeout > 0):
            raise TypeError("run() takes a command as text, a positive time-out and a number of bytes")
        if len(command) > MAX_ARGUMENTS:  # a model wrote it, so it is no crash of the agent's
            return self._thread.request(lambda: CommandResult("The command is too long to run.", 126))
        return self._thread.request(lambda: self._console.run(command, timeout, max_output))
