"""The tree that MCTS grows, and its UCT policy."""

import math
from dataclasses import dataclass

from probe_resume.pipeline.strategies.checkpoint import MAX_DEPTH

MAX_CHILDREN = 2
EXPLORATION = math.sqrt(2)


@dataclass(eq=False)
class Node:
    number: int  # in order of creation; the root is 0
    parent: "Node | None" = None
    claimed: bool = False
    expansions: int = 0  # those that led nowhere included
    visits: int = 1  # nodes in the subtree
    _scores: int = 0
    _total: float = 0.0

    def __post_init__(self) -> None:
        for ancestor in self._lineage()[1:]:
            ancestor.visits += 1

    def back_up(self, score: float) -> None:
        for node in self._lineage():
            node._scores += 1
            node._total += score

    @property
    def is_open(self) -> bool:
        return not self.claimed and self.expansions < MAX_CHILDREN and len(self._lineage()) <= MAX_DEPTH

    @property
    def value(self) -> float:
        """The mean score of the subtree."""
        return self._total / self._scores if self._scores else 0.0

    @property
    def uct(self) -> float:
        return self.value + EXPLORATION * math.sqrt(math.log((self.parent or self).visits) / self.visits)

    def _lineage(self) -> list["Node"]:
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes


def next_to_expand(nodes: list[Node]) -> Node | None:
    """Every open node competes. Filling each level first would never get a long task to a claim."""
    open_nodes = [node for node in nodes if node.is_open]
    return max(open_nodes, key=lambda node: (node.uct, node.number), default=None)


def best(nodes: list[Node]) -> Node | None:
    """The claimed node of highest value, the earliest of equals; with no claim, the best and latest."""
    if claimed := [node for node in nodes if node.claimed]:
        return max(claimed, key=lambda node: node.value)
    return max((node for node in nodes if node.parent), key=lambda n: (n.value, n.number), default=None)
