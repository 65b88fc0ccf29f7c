import pytest

from probe_resume.pipeline.agents.models.scripted import Call
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.layers import host_tools
from probe_resume.pipeline.sandbox.prepare import prepare
from support.arms import ACCEPT, SUBMIT, bash

pytestmark = pytest.mark.needs("tmux")


def without_tmux(state):
    with state.fork({"/usr/bin/tmux": None, "/usr/lib/locale": None}) as sandbox:
        return sandbox.snapshot()


@pytest.fixture(scope="module")
def start(any_backend, shop_environment):
    """Like most task images, it has no tmux of its own."""
    with prepare(shop_environment, any_backend) as prepared, without_tmux(prepared.initial) as state:
        yield state


def keys(keystrokes, **more):
    return Call("terminal", {"keystrokes": keystrokes, "seconds": 0.1, **more})


def until(expected, *steps):
    """A script that takes its steps in order, and looks again while an awaited text is not on the screen."""
    left, awaited = list(zip(steps, expected, strict=True)), []

    def script(request):
        if awaited and awaited[-1][1] not in request.messages[-1].text and len(request.messages) < 300:
            return Call("terminal", {**awaited[-1][0].arguments, "keystrokes": ""})
        awaited.append(left.pop(0))
        return awaited[-1][0]

    return script


@pytest.mark.slow
def test_an_interactive_program_keeps_running_between_calls(play, start):
    script = until(
        [">>>", "", "", "é42", "KeyboardInterrupt", ""],
        keys("python -q\n"),
        keys("x = 6 * 7;"),
        keys("Enter"),
        keys("print(f'é{x}', flush=True); import time; time.sleep(500)\n"),
        keys("C-c"),
        SUBMIT,
    )
    played = play(script, critic="none", terminal=True, start=start)
    screen = played.outputs("actor")[-1]
    assert "x = 6 * 7;\n" in screen and "\né42\n" in screen and "KeyboardInterrupt" in screen


@pytest.mark.slow
def test_a_read_only_fork_has_a_terminal(play, start):
    look = until(["RIGHT", ""], keys("test -t 0 && tr a-z A-Z < answer.txt\n", fork="candidate"), ACCEPT)
    played = play(
        [keys(""), bash("echo right > answer.txt"), SUBMIT], look, critic="read", terminal=True, start=start
    )
    assert "RIGHT" in played.outputs("critic")[-1]


@pytest.mark.slow
def test_the_critic_finds_the_actors_program_in_a_live_fork_and_is_told_of_it_otherwise(
    play, start, any_settings
):
    actor = until([">>>", "21", ""], keys("python -q\n"), keys("x = 3 * 7; x\n"), SUBMIT)
    live = any_settings.backend == "live"
    question = keys("x * 2\n", fork="candidate")
    critic = until(["42" if live else "command not found", ""], question, ACCEPT)
    played = play(actor, critic, terminal=True, start=start)
    assert ("\n42\n" in played.outputs("critic")[-1]) == live
    assert ("- python -q" in played.critic[0].messages[1].text) != live


def test_where_there_is_no_tmux_to_borrow_nothing_is_spent(play, initial, monkeypatch, tmp_path):
    monkeypatch.setattr(host_tools, "SYSTEM_PATH", str(tmp_path))
    host_tools.borrowed_program.cache_clear()
    with without_tmux(initial) as bare, pytest.raises(HarnessFault, match="needs tmux"):
        play([], terminal=True, start=bare)
