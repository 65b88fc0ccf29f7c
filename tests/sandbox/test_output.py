"""What is left of output that is too long, or whose command is stopped."""

import pytest

from probe_resume.pipeline.core.text import clip


def test_long_output_is_cut_at_line_ends(initial):
    with initial.fork() as sandbox:
        lines = sandbox.shell.run("seq 1000000 1009999", 60, 1001).output
        one_line = sandbox.shell.run("printf '%09000d\\n' 7", 60, 1000).output
    kept = [line for line in lines.splitlines() if "left out" not in line]
    assert {len(line) for line in kept} == {7}
    assert f"[... {8 * (10_000 - len(kept))} bytes left out ...]" in lines
    assert (len(one_line) > 1000, one_line.endswith("007\n")) == (True, True)
    assert {len(line) for line in clip("1234567\n" * 99, 101).splitlines()} == {7, len("[... shortened ...]")}


@pytest.mark.slow
def test_a_command_that_times_out_gives_what_it_had_printed(initial):
    program = "import time; print('held' + 'back'); time.sleep(999)"
    hanging = f"python - <<'EOF' | tail -n 20\n{program}\nEOF"
    with initial.fork() as sandbox:
        for seconds in (1, 4, 16):  # a busy machine may not let Python start, or flush, in time
            result = sandbox.shell.run(f"{hanging}\necho went on", seconds)
            if "heldback" in result.output:
                break
        assert (result.timed_out, "heldback" in result.output, "went on" in result.output) == (
            True,
            True,
            False,
        )
        assert not sandbox.processes()
