"""No critic and no search policy: the actor has snapshot and restore tools, to use as it likes."""

from collections.abc import Callable

from probe_resume.pipeline.agents.actors.model import actor_loop, brief_actor
from probe_resume.pipeline.agents.tools.arguments import BadCall, SnapshotName
from probe_resume.pipeline.agents.tools.loop import Action, action
from probe_resume.pipeline.sandbox.interface import (
    MAX_OUTPUT_BYTES,
    CommandResult,
    Resource,
    Snapshot,
    Wrecked,
)
from probe_resume.pipeline.strategies.restore_point import MAX_DEPTH, RestorePoint
from probe_resume.pipeline.strategies.search import Search

MAX_SNAPSHOTS = 32  # each may be a copy of all that the actor has written


def branch_freely(search: Search) -> str:
    def recorded(tool: str, perform: Callable[[SnapshotName], str]) -> Action:
        def answer(call: SnapshotName) -> str:
            text = perform(call)
            search.context.transcript.add("actor", "command", text, tool=tool, command=call.model_dump_json())
            return text

        return action(search.context.tool(tool), SnapshotName, answer)

    with Branches(search.initial, search.context.render) as branches:
        tools = [recorded("snapshot", branches.snapshot), recorded("restore", branches.restore)]
        with search.keeping_what_is_left(lambda: branches.sandbox):
            summary = actor_loop(brief_actor(search.context), branches, tools).run().summary
        search.claim(branches.sandbox, summary)
    return "claimed"


class Branches(Resource):
    """The saved states, and a shell in whichever sandbox is the present one."""

    def __init__(self, initial: Snapshot, render: Callable[..., str]) -> None:
        """`render` words the answers for a model."""
        self._render = render
        self._initial = self._origin = RestorePoint(initial)
        self._saved: dict[str, RestorePoint] = {}
        self.sandbox = self._initial.restore()

    def run(self, command: str, timeout: float, max_output: int = MAX_OUTPUT_BYTES) -> CommandResult:
        try:
            return self.sandbox.shell.run(command, timeout, max_output)
        except Wrecked as wreck:  # undoing damage is what the tools are for
            return CommandResult(self._render("sandbox_wrecked", wreck=wreck), exit_code=126)

    def snapshot(self, call: SnapshotName) -> str:
        name = call.name or next(str(n) for n in range(1, MAX_SNAPSHOTS + 2) if str(n) not in self._saved)
        if name == "initial":
            raise BadCall("`initial` always names the start of the task")
        if name not in self._saved and len(self._saved) >= MAX_SNAPSHOTS:
            raise BadCall(f"you have {MAX_SNAPSHOTS} snapshots; give the name of one to replace")
        if self._origin.depth >= MAX_DEPTH:
            raise BadCall(f"this state has been saved and restored {MAX_DEPTH} times, which is the limit")
        try:
            restore_point = self._origin.after(self.sandbox)
        except Wrecked as wreck:
            raise BadCall(f"the sandbox is wrecked ({wreck}); restore a saved state") from wreck
        if replaced := self._saved.pop(name, None):
            replaced.state.close()
        self._saved[name] = restore_point
        return f"Saved as {name}."

    def restore(self, call: SnapshotName) -> str:
        known = {"initial": self._initial, **self._saved}
        name = call.name or next(reversed(known))
        if name not in known:
            raise BadCall(f"there is no such snapshot; there are: {', '.join(known)}")
        try:
            left, self.sandbox = self.sandbox, known[name].restore()
        except Wrecked as wreck:
            raise BadCall(f"that snapshot cannot run ({wreck}); restore an earlier one") from wreck
        left.close()
        self._origin = known[name]
        return self._render("restored", lost_processes=known[name].state.lost_processes)

    def close(self) -> None:
        self.sandbox.close()
        for restore_point in self._saved.values():
            restore_point.state.close()
