"""Forks beside Docker's commit and run, and commands beside mini-swe-agent's. Usage: sandboxes.py TASKS"""

import logging
import os
import sys
import time

import docker
from minisweagent.environments.docker import DockerEnvironment

from measuring import SIX_TASKS, at_most, faster, median, seconds
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.interface import Snapshot
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.selection import TaskOptions

ROUNDS = 15
SETTLE_SECONDS = 0.1  # deletion goes on in the background, and a claim is not made in the instant of a write


def change(megabytes: int) -> str:
    return f"for n in $(seq {megabytes}); do head -c 1M /dev/urandom >changed-$n; done"


def until_a_fork_answers(snapshot: Snapshot) -> float:
    time.sleep(SETTLE_SECONDS)
    began = time.perf_counter()
    with snapshot.fork() as fork:
        assert fork.shell.run("test -s changed-1", 60).exit_code == 0
        return time.perf_counter() - began


def first_claim(initial: Snapshot) -> float:
    with initial.fork() as sandbox:
        sandbox.shell.run(change(1), 60)
        began = time.perf_counter()
        with sandbox.snapshot() as snapshot:
            return time.perf_counter() - began + until_a_fork_answers(snapshot)


def later(initial: Snapshot, megabytes: int) -> tuple[float, float]:
    """The time of another fork, and of another claim after a small edit."""
    with initial.fork() as sandbox:
        sandbox.shell.run(f"{change(1)}; head -c {megabytes - 1}M /dev/urandom >bulk; sync", 600)

        def claim() -> float:
            sandbox.shell.run(f"echo '#' >>setup.py; sleep {SETTLE_SECONDS}", 60)
            began = time.perf_counter()
            with sandbox.snapshot() as snapshot:
                return time.perf_counter() - began + until_a_fork_answers(snapshot)

        time.sleep(SETTLE_SECONDS)
        with sandbox.snapshot() as first:
            os.sync()
            return median(lambda: until_a_fork_answers(first), ROUNDS), median(claim, ROUNDS)


def commit_and_run(engine: docker.DockerClient, image: str) -> float:
    quiet = {
        "network_mode": "none",
        "detach": True,
        "entrypoint": ["sleep", "600"],
        "working_dir": "/testbed",
    }
    original = engine.containers.run(image, **quiet)
    original.exec_run(["bash", "-c", change(1)])
    began = time.perf_counter()
    committed = original.commit()
    fork = engine.containers.run(committed.id, **quiet)
    assert fork.exec_run("test -s changed-1").exit_code == 0
    took = time.perf_counter() - began
    for container in (fork, original):
        container.remove(force=True)
    committed.remove(noprune=True)
    return took


def peer_command(engine: docker.DockerClient, image: str) -> float:
    peer = DockerEnvironment(
        image=image, run_args=["--rm", "--network=none"], logger=logging.getLogger("peer")
    )
    try:
        return median(lambda: seconds(lambda: peer.execute({"command": "ls"})), 50)
    finally:
        engine.containers.get(peer.container_id).remove(force=True)
        peer.container_id = None


def main(tasks: str) -> None:
    [django] = load_tasks(tasks, TaskOptions(only=SIX_TASKS[:1]))
    base_image, engine = os.environ["PROBE_RESUME_TEST_BASE_IMAGE"], docker.from_env()
    with (
        open_backend(SandboxSettings(backend="docker", base_image=base_image)) as in_docker,
        prepare(django.task.environment, in_docker) as as_image,
        open_backend(SandboxSettings(backend="local")) as backend,
        prepare(django.task.environment, backend) as prepared,
    ):
        initial, image = prepared.initial, as_image.initial.image.id
        theirs = median(lambda: commit_and_run(engine, image), ROUNDS)
        faster("snapshot and fork, beside Docker", median(lambda: first_claim(initial), ROUNDS), theirs, 15)
        with initial.fork() as sandbox:
            ours = median(lambda: seconds(lambda: sandbox.shell.run("ls /", 60)), 50)
        faster("one command, beside mini-swe-agent", ours, peer_command(engine, base_image), 20)
        for what, small, large in zip(
            ("fork", "claim"), later(initial, 1), later(initial, 1024), strict=True
        ):
            at_most(f"a second {what} with 1 GB changed, beside 1 MB", large * 1000, small * 1000, 2, "ms")


main(sys.argv[1])
