"""The paid half of a trial. Once it has ended it is stored, and never run again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.transcript import Transcript
from probe_resume.pipeline.batch.job import JOURNALS, Solver
from probe_resume.pipeline.batch.saved_states import load_state, save_state
from probe_resume.pipeline.batch.workshop import ReadyTask
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.records import ClaimResult, Record, Usage
from probe_resume.pipeline.sandbox.interface import Snapshot, Wrecked
from probe_resume.pipeline.sandbox.interruption import check_interruption
from probe_resume.pipeline.strategies.episode import Claim, Episode

ENDING = "ending.json"


class Ending(Record):
    """How the loop ended. Its claims are not graded yet, whatever `resolved` says."""

    claims: tuple[ClaimResult, ...]
    lost_processes: tuple[tuple[str, ...], ...]
    stop: str
    submitted: int | None
    seconds: float
    actor_usage: Usage
    critic_usage: Usage


@dataclass(frozen=True)
class Attempt:
    ending: Ending
    states: Sequence[Callable[[], Snapshot]]  # one for each claim


@contextmanager
def attempt(
    statement: str, solver: Solver, ready: ReadyTask, folder: Path, meter: Meter, cache: Path
) -> Iterator[Attempt]:
    ending_file = folder / ENDING
    with ExitStack() as held:
        if ending := _stored_ending(ending_file):

            def restore(number: int) -> Snapshot:
                with ready.grader.initial.fork(load_state(folder / f"claim-{number}.state")) as sandbox:
                    state = held.enter_context(sandbox.snapshot())
                state.lost_processes = ending.lost_processes[number - 1]
                return state

            yield Attempt(ending, [partial(restore, number + 1) for number in range(len(ending.claims))])
        else:
            for stale in (ending_file, *folder.glob("claim-*"), *folder.glob("patch-alone.*")):
                stale.unlink(missing_ok=True)  # no grade exists while an agent runs
            episode = held.enter_context(_solve(statement, solver, ready, folder, meter, cache))
            if episode.stop == "wrecked":
                check_interruption()  # the signal that stops us may be what ended the sandbox
            ended = _ending_of(episode, meter)
            # Without its states a trial is run again, and then its journals spare the model.
            with suppress(Wrecked):
                for number, claim in enumerate(episode.claims, 1):
                    if not claim.state.holds_processes:
                        save_state(claim.state, folder / f"claim-{number}.state")
            write_whole(ending_file, ended.model_dump_json().encode())
            yield Attempt(ended, [partial(_state_of, claim) for claim in episode.claims])


def discard_drafts(folder: Path) -> None:
    """What only an unfinished trial needs."""
    for path in (*folder.glob(JOURNALS), *folder.glob("*.state"), *folder.glob("*.partial")):
        path.unlink()
    (folder / "fault.txt").unlink(missing_ok=True)


def _solve(
    statement: str, solver: Solver, ready: ReadyTask, folder: Path, meter: Meter, cache: Path
) -> Episode:
    # Imported here, since grading a patch needs no model.
    from probe_resume.pipeline.agents.choose_actor import equipped
    from probe_resume.pipeline.agents.models.client import connect
    from probe_resume.pipeline.agents.models.journal import Journaled
    from probe_resume.pipeline.strategies.solve import solve

    with ExitStack() as held:
        with meter.paused():
            models = {
                agent: Journaled(connect(settings), folder / JOURNALS.replace("*", agent))
                for agent, settings in solver.models.items()
            }
            initial = held.enter_context(equipped(ready.grader.initial, solver.search.agent, cache))
        transcript = Transcript(folder / "transcript.jsonl", meter)
        return solve(statement, initial, solver.search, models, meter, transcript)


def _stored_ending(path: Path) -> Ending | None:
    """Only where each claim has its grade or its state."""
    with suppress(FileNotFoundError, ValueError):
        ending = Ending.model_validate_json(path.read_bytes())
        if all(
            any(path.with_name(f"claim-{number + 1}.{kind}").exists() for kind in ("grade.json", "state"))
            for number in range(len(ending.claims))
        ):
            return ending
    return None


def _state_of(claim: Claim) -> Snapshot:
    return claim.state


def _ending_of(episode: Episode, meter: Meter) -> Ending:
    return Ending(
        claims=tuple(
            ClaimResult(
                verdict=claim.verdict,
                resolved=False,
                cost_usd=claim.cost_usd,
                seconds=claim.seconds,
                probe_cost_usd=claim.probe_cost_usd,
                probe_seconds=claim.probe_seconds,
                probe_commands=claim.probe_commands,
            )
            for claim in episode.claims
        ),
        lost_processes=tuple(claim.state.lost_processes for claim in episode.claims),
        stop=episode.stop,
        submitted=episode.submitted,
        seconds=round(meter.seconds, 3),
        actor_usage=meter.usage["actor"],
        critic_usage=meter.usage["critic"],
    )
