"""Runs starter tasks with scripted replies and output that never repeats: once in peace, and then under
provider faults with SIGKILLs, with cost pauses, and on a cluster that loses every worker.

Each run must end with the outcomes of the peaceful one, and leave nothing behind. It may be billed for one
extra reply for each trial that a kill interrupted, and for none through a pause.
Usage: .venv/bin/python scripts/chaos.py [--trials 200] [--kills 12] [--pauses 12] [--losses 3] [--seed 1]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from probe_resume import Message, read_results
from probe_resume.pipeline.agents.models.scripted import (
    Call,
    Delay,
    HangUp,
    Raw,
    Request,
    Say,
    ScriptedServer,
    Step,
    api_error,
)
from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.demo import starter_script
from probe_resume.pipeline.runs.spend import read_spend
from probe_resume.task_sets.starter_rows import STARTER

FAULTS: tuple[Step, ...] = (
    api_error(429, "rate_limit_exceeded", retry_after=0.1),
    api_error(500),
    api_error(503),
    api_error(400, "invalid_prompt", "Your prompt was flagged as potentially violating our usage policy."),
    api_error(500, message="Context size has been exceeded."),
    Raw(200, "<html>Bad gateway</html>"),
    Raw(200, {"choices": None}),
    Say(""),
    Say('<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>'),  # no tool parser
    HangUp(),
)
TOO_LARGE = Raw(413, "<html>413 Request Entity Too Large</html>")
NOISE = "date +%s%N; head -c 600 /dev/urandom | base64"
TASKS = WORKERS = 4
LOOPBACK = ("--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard")


class Provider:
    """A reply counts as billed when it is asked for, whether or not it arrives."""

    def __init__(self, fault_rate: float, seed: int) -> None:
        self.replies = self.faults = 0
        self._script, self._fault_rate, self._random = starter_script(), fault_rate, random.Random(seed)
        self._failed: set[str] = set()  # a refusal that repeats would be a real one
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> Step:
        last, is_actor = request.messages[-1].text, "submit" in request.tools
        with self._lock:
            if self._random.random() < self._fault_rate and last[:100] not in self._failed:
                self._failed.add(last[:100])
                self.faults += 1
                can_be_shortened = is_actor and request.messages[-1].role == "tool" and len(last) > 600
                return self._random.choice((*FAULTS, TOO_LARGE) if can_be_shortened else FAULTS)
            self.replies += 1
            return Delay(self._random.random() / 20, (self._act if is_actor else self._script)(request))

    def _act(self, request: Request) -> Step:
        """Each reply bears its number, since a conversation that was shortened has lost turns."""
        said = (each.text for each in request.messages if each.role == "assistant")
        turn = max(map(int, re.findall(r"\[turn (\d+)\]", " ".join(said))), default=0)
        step = self._script(
            replace(request, messages=request.messages[:2] + [Message(role="assistant")] * turn)
        )
        [call] = (each for each in (step if isinstance(step, list) else [step]) if isinstance(each, Call))
        if call.name == "bash":
            call = Call("bash", {"command": f"{NOISE}\n{dict(call.arguments)['command']}"})
        return [Say(f"[turn {turn + 1}]"), call]


class Batch:
    """One run folder, and the commands that fill it."""

    def __init__(
        self, home: Path, name: str, trials: int, provider: Provider, server: ScriptedServer
    ) -> None:
        self.home, self.out, self.provider = home, home / name, provider
        self.interrupted = 0  # trials, by all kills together
        self.finished: set[bytes] = set()
        self.scratch_names: set[str] = set()
        rows = map(json.loads, (STARTER / "tasks.jsonl").read_text(encoding="utf-8").splitlines())
        self._flags = [f"--only={row['instance_id']}" for row in rows][:TASKS]
        self._flags += [f"--trials={trials // TASKS}", f"--out={self.out}", f"--base-url={server.base_url}"]
        self._flags += ["--model=scripted", "--price=1,1", "--backend=local", f"--workers={WORKERS}"]

    def start(self, *flags: str) -> subprocess.Popen[bytes]:
        return spawn(self.home, "probe_resume", "run", "starter", *self._flags, *flags)

    def kill_after(
        self, replies: int, victims: Sequence[subprocess.Popen[bytes]], dice: random.Random
    ) -> None:
        while self.provider.replies < replies and all(each.poll() is None for each in victims):
            time.sleep(0.01)
        time.sleep(dice.random() / 10)
        for each in victims:
            each.kill()
        if any(each.wait() != -9 for each in victims):
            raise SystemExit(f"A process ended before it could be killed.\n{(self.home / 'log').read_text()}")
        self.interrupted += min(WORKERS, len(list(self.out.glob("trials/*/*/*/checkpoint"))))
        self.scratch_names |= {path.name for path in self.home.glob("cache/layers-*/run-*")}
        self.finished |= {line for line in self.lines() if b'"outcome":"error"' not in line}

    def lines(self) -> list[bytes]:
        return (self.out / "results.jsonl").read_bytes().split(b"\n")[:-1]

    def outcomes(self) -> dict[tuple[str, int], object]:
        """Reading refuses a trial that is there twice."""
        return {
            (each.instance_id, each.trial): (each.outcome, [(c.verdict, c.resolved) for c in each.claims])
            for each in read_results(self.out)
        }

    def leftovers(self) -> list[object]:
        found: list[object] = [*self.home.glob("cache/layers-*/run-*"), *self.home.glob("tmp/*")]
        found += [*self.out.rglob("*.partial"), *self.out.rglob("checkpoint")]
        for mounts in Path("/proc").glob("[0-9]*/mountinfo"):  # any process with one of our sandboxes mounted
            with suppress(OSError):
                found += [mounts.parent for name in self.scratch_names if name in mounts.read_text()]
        return found


def spawn(home: Path, *arguments: str, temp: str = "tmp") -> subprocess.Popen[bytes]:
    (home / temp).mkdir(exist_ok=True)
    variables = os.environ | {"PROBE_RESUME_CACHE": str(home / "cache"), "TMPDIR": str(home / temp)}
    with (home / "log").open("ab") as log:
        return subprocess.Popen([sys.executable, "-m", *arguments], env=variables, stdout=log, stderr=log)


@contextmanager
def ending(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def moments(calm: Batch, times: int, dice: random.Random) -> list[int]:
    """In replies."""
    return sorted(dice.randrange(1, calm.provider.replies * 8 // 10) for _ in range(times))


def with_kills(batch: Batch, calm: Batch, times: int, dice: random.Random) -> None:
    for replies in moments(calm, times, dice):
        batch.kill_after(replies, [batch.start()], dice)


def with_pauses(batch: Batch, calm: Batch, times: int, dice: random.Random) -> None:
    price = (read_spend(calm.out).cost_usd or 0) / calm.provider.replies
    for replies in moments(calm, times, dice):
        if batch.start(f"--max-cost={replies * price}").wait() != 1:
            raise SystemExit("A batch did not pause at its cap.")


def with_lost_workers(batch: Batch, calm: Batch, times: int, dice: random.Random) -> None:
    """One coordinator sees all of it through."""
    home, contact = batch.home, batch.home / "scheduler.json"
    with ExitStack() as running:

        def dask(*arguments: str) -> subprocess.Popen[bytes]:
            return running.enter_context(ending(spawn(home, "dask", *arguments, *LOOPBACK, temp="dask")))

        def workers() -> list[subprocess.Popen[bytes]]:
            return [dask("worker", address, f"--nthreads={WORKERS // 2}", "--no-nanny") for _ in range(2)]

        scheduler = dask("scheduler", "--port=0", f"--scheduler-file={contact}")
        while scheduler.poll() is None and not (
            contact.exists() and contact.read_text().strip().endswith("}")
        ):
            time.sleep(0.1)
        address = json.loads(contact.read_text())["address"]
        coordinator = running.enter_context(ending(batch.start(f"--scheduler={address}")))
        for replies in moments(calm, times, dice):
            batch.kill_after(replies, workers(), dice)
        workers()
        if coordinator.wait():
            raise SystemExit(f"The coordinator failed.\n{(home / 'log').read_text()[-3000:]}")


def main(home: Path, trials: int, kills: int, pauses: int, losses: int, seed: int) -> Iterator[str]:
    """Yields what went wrong."""
    with ScriptedServer(provider := Provider(0, seed), keep_requests=False) as server:
        calm = Batch(home, "calm", trials, provider, server)
        if calm.start().wait():
            raise SystemExit((home / "log").read_text())
    print(f"In peace: {len(calm.outcomes())} scripted trials, {provider.replies} replies billed.", flush=True)
    storms = {"SIGKILLs": (with_kills, kills), "cost pauses": (with_pauses, pauses)}
    storms["losses of every worker"] = (with_lost_workers, losses)
    for name, (storm, times) in storms.items():
        if not times:
            continue
        with ScriptedServer(provider := Provider(0.1, seed), keep_requests=False) as server:
            batch = Batch(home, storm.__name__, trials, provider, server)
            storm(batch, calm, times, random.Random(seed))
            status = batch.start().wait()
        extra = provider.replies - calm.provider.replies
        print(
            f"{times} {name}, {provider.faults} provider faults: "
            f"{extra} more replies billed, {batch.interrupted} trials interrupted by a kill.",
            flush=True,
        )
        checks = {
            f"the last command exited with {status}": status == 0,
            "the outcomes differ": batch.outcomes() == calm.outcomes(),
            "too many replies were billed": extra <= batch.interrupted,
            "a finished trial was lost or run again": batch.finished <= set(batch.lines()),
            f"left behind: {(left := batch.leftovers())}": not left,
        }
        yield from (f"With {name}: {problem}." for problem, holds in checks.items() if not holds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"trials": 200, "kills": 12, "pauses": 12, "losses": 3, "seed": 1}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    folder = Path(tempfile.mkdtemp())
    try:
        problems = list(main(folder, **vars(parser.parse_args())))
    finally:
        remove(folder)
    print("\n".join(problems) or "Same outcomes, nothing duplicated, nothing left behind.")
    sys.exit(bool(problems))
