"""Which of a transcript's steps led to which state."""

from collections.abc import Iterator, Sequence

from probe_resume.pipeline.agents.trajectory import trajectory_of
from probe_resume.pipeline.core.records import Event

DEPTHS = (25, 50, 75)  # per cent of the turns up to the first claim


def paths_to_claims(events: Sequence[Event], strategy: str) -> Iterator[list[Event]]:
    """For each claim, the trajectory from the initial state to it."""
    path: list[Event] = []
    nodes: dict[int, list[Event]] = {0: []}
    for event in events:
        if event.parent_node is not None:
            path = list(nodes[event.parent_node])
        elif event.node is not None:
            nodes[event.node] = list(path)
        elif event.kind == "verdict" and strategy != "resume":
            path = []
        else:
            path += trajectory_of([event])
            if event.kind == "claim":
                yield list(path)


def count_turns(path: Sequence[Event]) -> int:
    return sum(event.kind == "reply" for event in path)


def turns_at_depths(turns: int) -> dict[int, int]:
    """How many whole turns lie before each depth. The last turn is the claim's, so it is never among them."""
    return {depth: max(1, turns * depth // 100) for depth in DEPTHS} if turns > 1 else {}


def first_turns(path: Sequence[Event], turns: int) -> list[Event]:
    starts = [index for index, event in enumerate(path) if event.kind == "reply"]
    return list(path[: starts[turns]])
