"""Runs the script behind Backend.derive."""

from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.interface import Shell, Wrecked


def run_setup_script(shell: Shell, script: str, timeout: float) -> None:
    try:
        result = shell.run(f"(\n{script}\n)", timeout, max_output=2000)
    except Wrecked as wreck:
        raise Ungradable("invalid_task", f"setting up the environment broke it: {wreck}") from wreck
    if result.exit_code:
        how = f"took over {timeout:.0f} s" if result.timed_out else f"exited with {result.exit_code}"
        raise Ungradable("invalid_task", f"setting up the environment {how}: {result.output.strip()}")
