"""Monte Carlo tree search over snapshots, guided by a critic that sees only the trajectory."""

from dataclasses import dataclass

from probe_resume.pipeline.agents.actor import actor_loop, brief_actor
from probe_resume.pipeline.agents.actor_interface import GaveUp
from probe_resume.pipeline.agents.conversation import Conversation
from probe_resume.pipeline.agents.critics.model import ModelCritic
from probe_resume.pipeline.core.records import Event
from probe_resume.pipeline.sandbox.interface import Resource, Wrecked
from probe_resume.pipeline.strategies.checkpoint import Checkpoint
from probe_resume.pipeline.strategies.episode import Claim
from probe_resume.pipeline.strategies.search import Search
from probe_resume.pipeline.strategies.tree import Node, best, next_to_expand

TURNS = 5
MAX_NODES = 200  # each holds a snapshot, so a cheap model must not be able to fill the disk


def tree_search(search: Search) -> str:
    """However the search ends, the best node is submitted."""
    with Tree(search) as tree:
        stop = "exhausted"
        while node := next_to_expand(tree.nodes):
            if len(tree.nodes) > MAX_NODES:
                return "node_cap"
            try:
                tree.expand(node)
            except (GaveUp, Wrecked) as dead_end:  # only this branch is lost
                stop = "wrecked" if isinstance(dead_end, Wrecked) else str(dead_end)
                search.context.transcript.add("actor", "note", f"This branch ended: {stop}.")
        return "exhausted" if search.episode.claims else stop


@dataclass(frozen=True)
class Position:
    """Where the actor stood at a node that can be expanded."""

    checkpoint: Checkpoint
    conversation: Conversation
    trajectory: list[Event]


class Tree(Resource):
    def __init__(self, search: Search) -> None:
        self._search = search
        self.nodes = [Node(0)]
        self._positions = {0: Position(Checkpoint(search.initial), brief_actor(search.context), [])}

    def expand(self, parent: Node) -> None:
        """Restore a node, let the actor take its turns, and save and score the result as a child."""
        search, start = self._search, self._positions[parent.number]
        transcript = search.context.transcript
        search.context.meter.check()
        parent.expansions += 1
        transcript.round = len(search.episode.claims) + 1
        transcript.add("actor", "note", f"Expanding node {parent.number}.", parent_node=parent.number)
        first = len(transcript.events)
        conversation = start.conversation.branch()
        if lost := start.checkpoint.state.lost_processes:
            conversation.tell(search.context.render("restored", lost_processes=lost))

        with start.checkpoint.restore() as sandbox:
            loop = actor_loop(conversation, sandbox.shell)
            submitted = next((call for _ in range(TURNS) if (call := loop.turn())), None)
            claim = search.claim(sandbox, submitted.summary) if submitted else None
            steps = search.trajectory(first)
            if all(step.kind == "reply" for step in steps):
                raise GaveUp("stalled")
            trajectory = [*start.trajectory, *steps]
            if claim is None:
                reached = start.checkpoint.after(sandbox)
                self._positions[len(self.nodes)] = Position(reached, conversation, trajectory)
            child = Node(len(self.nodes), parent, claimed=claim is not None)
            self.nodes.append(child)
            transcript.add("actor", "note", f"This is node {child.number}.", node=child.number)

        critic = ModelCritic(search.context, scored=True)
        if claim:
            verdict = search.probe(critic, claim, trajectory)
        else:
            verdict = critic.probe(self._positions[child.number].checkpoint.state, search.initial, trajectory)
        if verdict:
            child.back_up(verdict.score)
            transcript.add("critic", "note", f"Node {child.number} scores {verdict.score:g}.")

    def close(self) -> None:
        """Hand the best node to the episode, and release the other unclaimed ones."""
        episode, context = self._search.episode, self._search.context
        chosen = best(self.nodes)
        self._positions.pop(0, None)  # the initial state is the caller's
        if chosen and chosen.claimed:
            episode.submitted = [node for node in self.nodes if node.claimed].index(chosen)
        elif chosen:
            state = self._positions.pop(chosen.number).checkpoint.state
            episode.claims.append(Claim(state, context.meter.cost_usd, context.meter.seconds))
        for position in self._positions.values():
            position.checkpoint.state.close()
        self.nodes, self._positions = [], {}
        if chosen:
            context.transcript.add("actor", "note", f"Node {chosen.number} is submitted.")
