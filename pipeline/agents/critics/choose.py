"""Which critic a trial gets: a built-in one, or the one that a module:attribute names."""

from collections.abc import Iterator
from contextlib import contextmanager

from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.critics.interface import TrialCritic
from probe_resume.pipeline.agents.critics.model import ModelCritic
from probe_resume.pipeline.agents.critics.python import PythonCritic
from probe_resume.pipeline.agents.critics.tests import TestsCritic
from probe_resume.pipeline.agents.settings import CRITICS, AgentSettings
from probe_resume.pipeline.agents.user_code.job import import_agent
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.lookup import is_import_path, source_digest


def check_critic(settings: AgentSettings) -> None:
    """Refuse, before anything is spent, what cannot work or would be ignored in silence."""
    critic = settings.access
    if is_import_path(critic):
        import_agent(critic, "critic")
    elif critic not in CRITICS:
        raise InputError(f"Unknown critic {critic!r}. Give {', '.join(CRITICS)} or module:attribute.")
    if critic == "tests" and not (settings.check or "").strip():
        raise InputError("--critic tests needs --check COMMAND, which it runs in both forks.")
    if critic != "tests" and settings.check is not None:
        raise InputError(f"--check is run only by --critic tests, and the critic is {critic}.")
    if critic != "traj" and settings.critic_prompt != "plain":
        raise InputError(f"--critic-prompt {settings.critic_prompt} is for --critic traj, not {critic}.")


def critic_content(critic: str) -> str | None:
    """A hash of the code of someone's own critic."""
    return source_digest(critic, import_agent(critic, "critic")) if is_import_path(critic) else None


@contextmanager
def open_critic(context: TrialContext, scored: bool = False) -> Iterator[TrialCritic | None]:
    name = context.settings.access
    if name == "none":
        yield None
    elif context.settings.check is not None:
        yield TestsCritic(context, context.settings.check)
    elif is_import_path(name):
        with PythonCritic(name, context) as critic:
            yield critic
    else:
        yield ModelCritic(context, scored)
