"""A state that the actor can go on from: a snapshot, and what its shell knew."""

from contextlib import ExitStack
from dataclasses import dataclass

from probe_resume.pipeline.sandbox.interface import Sandbox, Snapshot
from probe_resume.pipeline.sandbox.shell.state import describe_shell, restore_shell

MAX_DEPTH = 64  # snapshots of forks of snapshots: each adds a layer, and Docker stacks only 125


@dataclass(frozen=True)
class RestorePoint:
    state: Snapshot
    shell_state: str = ""
    depth: int = 0

    def after(self, sandbox: Sandbox) -> "RestorePoint":
        """The present state of a sandbox that was restored from this point."""
        described, _ = describe_shell(sandbox.shell)
        return RestorePoint(sandbox.snapshot(), described, self.depth + 1)

    def restore(self) -> Sandbox:
        """A fork whose shell knows what it knew."""
        with ExitStack() as on_fault:
            sandbox = on_fault.enter_context(self.state.fork())
            restore_shell(sandbox.shell, self.shell_state)
            on_fault.pop_all()
        return sandbox
