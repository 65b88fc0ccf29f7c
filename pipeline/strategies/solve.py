"""One trial's search, from the task's statement to the claims that will be graded."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from probe_resume.pipeline.agents.actor_interface import GaveUp
from probe_resume.pipeline.agents.choose_actor import check_agent
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.host_tmux import with_tmux
from probe_resume.pipeline.agents.meter import Meter, OutOfMoney, OutOfTime
from probe_resume.pipeline.agents.models.interface import Model
from probe_resume.pipeline.agents.settings import AgentSettings, Strategy
from probe_resume.pipeline.agents.transcript import Transcript
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.records import Agent
from probe_resume.pipeline.sandbox.interface import Snapshot, Wrecked
from probe_resume.pipeline.strategies.branching import branch_freely
from probe_resume.pipeline.strategies.episode import Episode
from probe_resume.pipeline.strategies.mcts import tree_search
from probe_resume.pipeline.strategies.restart import probe_and_restart
from probe_resume.pipeline.strategies.resume import probe_and_resume
from probe_resume.pipeline.strategies.search import Search

STRATEGIES: Mapping[Strategy, Callable[[Search], str]] = {
    "resume": probe_and_resume,
    "restart": probe_and_restart,
    "mcts": tree_search,
    "branching": branch_freely,
}


def solve(
    statement: str,
    initial: Snapshot,
    settings: AgentSettings,
    models: Mapping[Agent, Model],
    meter: Meter,
    transcript: Transcript,
) -> Episode:
    """Whatever is within the agents' reach ends in an Episode, which the caller closes.

    HarnessFault and BatchStopped pass through, with nothing left open.
    """
    context = TrialContext(statement, initial.workdir, settings, models, meter, transcript)
    with ExitStack() as held, ExitStack() as on_fault:
        if settings.terminal:
            with meter.paused():
                initial = held.enter_context(with_tmux(initial))
        episode = on_fault.enter_context(Episode())
        try:
            episode.stop = STRATEGIES[settings.strategy](Search(context, initial, episode))
        except OutOfTime:
            episode.stop = "out_of_time"
        except OutOfMoney:
            episode.stop = "out_of_money"
        except GaveUp as reason:
            episode.stop = str(reason) or "gave_up"
        except Wrecked as wreck:
            episode.stop = "wrecked"
            transcript.add("actor", "note", f"The sandbox is wrecked: {wreck}")
        transcript.add("actor", "note", f"The search ended: {episode.stop}.")
        on_fault.pop_all()
    return episode


def check_settings(settings: AgentSettings) -> None:
    """Refuse, before anything is spent, what cannot work or would be ignored in silence."""
    strategy, critic = settings.strategy, settings.access
    if strategy == "restart" and critic == "none":
        raise InputError("--strategy restart starts over after a rejection, so it needs a critic.")
    if strategy == "mcts" and critic != "traj":
        raise InputError(f"--strategy mcts scores trajectories with --critic traj, not {critic}.")
    if strategy == "branching" and critic != "none":
        raise InputError(f"--strategy branching has no critic: leave out --critic {critic}.")
    if critic == "tests" and not (settings.check or "").strip():
        raise InputError("--critic tests needs --check COMMAND, which it runs in both forks.")
    if critic != "tests" and settings.check is not None:
        raise InputError(f"--check is run only by --critic tests, and the critic is {critic}.")
    if critic != "traj" and settings.critic_prompt != "plain":
        raise InputError(f"--critic-prompt {settings.critic_prompt} is for --critic traj, not {critic}.")
    if settings.agent is not None:
        if strategy in ("mcts", "branching"):
            raise InputError(
                f"--strategy {strategy} needs the built-in actor, whose turns and tools it controls. "
                "With --agent, use resume or restart."
            )
        check_agent(settings.agent)
