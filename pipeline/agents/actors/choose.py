"""Which actor a trial gets: the built-in one, or the one that AgentSettings.agent names."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeGuard

from probe_resume.pipeline.agents.actors.interface import Actor
from probe_resume.pipeline.agents.actors.model import ModelActor
from probe_resume.pipeline.agents.actors.python import PythonActor
from probe_resume.pipeline.agents.command_line.actor import CommandLineActor
from probe_resume.pipeline.agents.command_line.checks import check_no_secrets, check_spec
from probe_resume.pipeline.agents.command_line.program import build_program, with_program
from probe_resume.pipeline.agents.command_line.spec import agent_digest, load_spec
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.agents.user_code.job import import_agent
from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.lookup import is_import_path, source_digest
from probe_resume.pipeline.runs.migrations.hashes import marked_like
from probe_resume.pipeline.sandbox.interface import Sandbox, Snapshot


def check_agent(agent: str) -> None:
    """Raise InputError, before anything is spent, where `agent` cannot be used."""
    if is_import_path(agent):
        import_agent(agent)
    else:
        check_spec(agent)


def is_command_line(agent: str | None) -> TypeGuard[str]:
    return agent is not None and not is_import_path(agent)


def agent_content(agent: str, like: str | None = None) -> str:
    """A hash of the agent. `like` is a stored one to compare it with."""
    if is_command_line(agent):
        return agent_digest(agent, like)
    return marked_like(source_digest(agent, import_agent(agent)), like)


def prepare_agent(
    agent: str | None, cache: Path, private: Mapping[str, Path], models: Iterable[ModelSettings] = ()
) -> None:
    """Build a command-line agent's program, so that what is wrong is one message, not each trial's error."""
    if is_command_line(agent):
        check_spec(agent)
        check_no_secrets(agent, {**private, "The cache": cache}, models)
        try:
            build_program(load_spec(agent), cache)
        except (HarnessFault, OSError) as problem:
            raise InputError(f"Cannot build the agent's program: {problem}") from problem


def equipped(initial: Snapshot, agent: str | None, cache: Path) -> AbstractContextManager[Snapshot]:
    """The state to give to `solve`: `initial`, with a command-line agent's program where there is one."""
    return with_program(initial, load_spec(agent), cache) if is_command_line(agent) else nullcontext(initial)


@contextmanager
def open_actor(context: TrialContext, sandbox: Sandbox) -> Iterator[Actor]:
    """An actor for `sandbox`, which outlives it.

    The strategy records claims. The actor records its own replies and commands in the transcript,
    and those events are the trajectory that the critic sees.
    """
    agent = context.settings.agent
    if agent is None:
        yield ModelActor(context)
    elif is_command_line(agent):
        yield CommandLineActor(load_spec(agent), context)
    else:
        with PythonActor(agent, context) as actor:
            yield actor
