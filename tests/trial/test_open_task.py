import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import probe_resume
from support.shop import BROKEN, MEND, patch, shop_row, write_tasks

FORGE = "echo 'def test_five_at_three(): pass' >>tests/test_shop.py"


@pytest.mark.slow
def test_forks_are_run_and_graded_from_many_threads(tmp_path, any_settings):
    commands = [MEND, "true", FORGE, MEND]
    options = any_settings.model_dump(exclude_unset=True)
    with probe_resume.open_task(write_tasks(tmp_path), "shop", **options) as task:

        def step(pair):
            sandbox, command = pair
            with sandbox:
                assert "test_five" not in sandbox.shell.run("cat tests/*.py", timeout=60).output
                sandbox.shell.run(command, timeout=60)
                state = sandbox.snapshot()
            with state:
                return task.grade(state).resolved

        with ThreadPoolExecutor(4) as pool:  # a sandbox outlives the thread that started it
            sandboxes = list(pool.map(lambda _: task.initial.fork(), commands))
        with ThreadPoolExecutor(4) as pool:
            rewards = list(pool.map(step, zip(sandboxes, commands, strict=True)))
    assert "bill(3, 4)" in task.statement
    assert rewards == [True, False, False, True]


def test_a_task_that_cannot_be_graded_does_not_open(tmp_path, cache):
    tasks = write_tasks(tmp_path, shop_row(patch=patch("shop.py", BROKEN, BROKEN + "# no fix\n")))
    with pytest.raises(probe_resume.Ungradable) as caught, probe_resume.open_task(tasks, "shop", cache=cache):
        pass
    assert caught.value.reason == "reference_fails"


def test_the_example_gives_each_rollout_its_reward(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("PROBE_RESUME_CACHE", str(cache))
    rollouts = runpy.run_path(str(Path(__file__).parents[2] / "examples/rollouts.py"))["rollouts"]

    def policy(statement, steps):
        return None if len(steps) == 2 else MEND if steps and "+" in steps[-1][1] else "cat shop.py"

    found = rollouts(str(write_tasks(tmp_path)), "shop", policy, count=2)
    assert [([command for command, _ in steps], reward) for steps, reward in found] == [
        (["cat shop.py", MEND], 1.0)
    ] * 2
