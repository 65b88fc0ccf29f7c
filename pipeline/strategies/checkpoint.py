"""A state that the actor can go on from: a snapshot, and what its shell knew."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

from probe_resume.pipeline.sandbox.interface import Sandbox, Snapshot

MAX_DEPTH = 64  # snapshots of forks of snapshots: each adds a layer, and Docker stacks only 125
_TIMEOUT = 30
_MAX_BYTES = 4 * 2**20
# Each line is marked, because a background job may print in between. %q never spans lines.
_DESCRIBE = r"""(
set +eux; unset IFS
printf '\nshell-state: builtin cd -- %q\n' "$PWD"
for __name in $(compgen -e); do printf '\nshell-state: export %s=%q\n' "$__name" "${!__name}"; done
) 2>/dev/null"""
_FORGET_VARIABLES = "unset -v $(compgen -e)"


@dataclass(frozen=True)
class Checkpoint:
    state: Snapshot
    shell_script: str = ""
    depth: int = 0

    def after(self, sandbox: Sandbox) -> "Checkpoint":
        """The present state of a sandbox that was restored from this checkpoint."""
        described = sandbox.shell.run(_DESCRIBE, _TIMEOUT, _MAX_BYTES).output
        script = "\n".join(re.findall(r"^shell-state: (.*)$", described, re.MULTILINE))
        return Checkpoint(sandbox.snapshot(), script, self.depth + 1)

    def restore(self) -> Sandbox:
        """A fork whose shell has the directory and exported variables back."""
        with ExitStack() as on_fault:
            sandbox = on_fault.enter_context(self.state.fork())
            if self.shell_script:
                sandbox.shell.run(f"{{ {_FORGET_VARIABLES}\n{self.shell_script}\n}} || :", _TIMEOUT)
            on_fault.pop_all()
        return sandbox
