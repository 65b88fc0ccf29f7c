"""A task as an environment for reinforcement learning: several rollouts at once, each with its reward."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import probe_resume

Steps = list[tuple[str, str]]  # each command, with what it printed
Policy = Callable[[str, Steps], str | None]  # from the statement and the steps so far; None ends the rollout
MAX_STEPS = 50


def rollouts(tasks: str, instance_id: str, policy: Policy, count: int = 8) -> list[tuple[Steps, float]]:
    def rollout(_: int) -> tuple[Steps, float]:
        steps: Steps = []
        try:
            with task.initial.fork() as sandbox:
                while len(steps) < MAX_STEPS and (command := policy(task.statement, steps)):
                    steps.append((command, sandbox.shell.run(command, timeout=60).output))
                with sandbox.snapshot() as state:
                    return steps, float(task.grade(state).resolved)
        except probe_resume.Wrecked:  # the policy's commands broke its sandbox
            return steps, 0.0

    with probe_resume.open_task(tasks, instance_id) as task, ThreadPoolExecutor(count) as pool:
        return list(pool.map(rollout, range(count)))
