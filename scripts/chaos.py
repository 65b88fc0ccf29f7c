"""Runs the starter set twice with scripted replies: once in peace, once under provider faults and SIGKILL.

Both runs must end with the same outcomes, each trial once, and nothing left behind.
Usage: .venv/bin/python scripts/chaos.py [--trials 200] [--kills 12] [--seed 1]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from probe_resume import read_results
from probe_resume.pipeline.agents.models.scripted import (
    Delay,
    HangUp,
    Raw,
    Request,
    ScriptedServer,
    Step,
    api_error,
)
from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.demo import starter_script
from probe_resume.task_sets.starter_rows import STARTER

FAULTS = (
    api_error(429, "rate_limit_exceeded", retry_after=0.1),
    api_error(500),
    api_error(503),
    Raw(200, "<html>Bad gateway</html>"),
    Raw(200, {"choices": None}),
    HangUp(),
)
TASKS = 4


class Provider:
    def __init__(self, fault_rate: float, seed: int) -> None:
        self.served: Counter[str] = Counter()
        self._script, self._fault_rate, self._random = starter_script(), fault_rate, random.Random(seed)

    def __call__(self, request: Request) -> Step:
        fails = self._random.random() < self._fault_rate
        self.served["faults" if fails else "replies"] += 1
        return (
            self._random.choice(FAULTS) if fails else Delay(self._random.random() / 20, self._script(request))
        )


def start(home: Path, out: Path, server: ScriptedServer, trials: int) -> subprocess.Popen[bytes]:
    rows = map(json.loads, (STARTER / "tasks.jsonl").read_text(encoding="utf-8").splitlines())
    only = [f"--only={row['instance_id']}" for row in rows][:TASKS]
    flags = [f"--trials={trials // TASKS}", f"--out={out}", f"--base-url={server.base_url}", *only]
    with (home / "log").open("ab") as log:
        return subprocess.Popen(
            [
                sys.executable,
                "-m",
                "probe_resume",
                "run",
                "starter",
                "--model=scripted",
                "--backend=local",
                *flags,
            ],
            env=os.environ | {"PROBE_RESUME_CACHE": str(home / "cache"), "TMPDIR": str(home / "tmp")},
            stdout=log,
            stderr=log,
        )


def finished_lines(out: Path) -> list[bytes]:
    with suppress(FileNotFoundError):
        return (out / "results.jsonl").read_bytes().split(b"\n")[:-1]
    return []


def outcomes(out: Path) -> dict[tuple[str, int], object]:
    """Reading refuses a trial that is there twice."""
    return {
        (each.instance_id, each.trial): (each.outcome, [(c.verdict, c.resolved) for c in each.claims])
        for each in read_results(out)
    }


def leftovers(home: Path, out: Path, scratch_names: set[str]) -> list[object]:
    found: list[object] = [*home.glob("cache/layers-*/run-*"), *home.glob("tmp/*"), *out.rglob("*.partial")]
    for mounts in Path("/proc").glob("[0-9]*/mountinfo"):  # any process with one of our sandboxes mounted
        with suppress(OSError):
            found += [mounts.parent for name in scratch_names if name in mounts.read_text()]
    return found


def main(home: Path, trials: int, kills: int, seed: int) -> list[str]:
    """Returns what went wrong."""
    (home / "tmp").mkdir()
    calm, stormy = Provider(0, seed), Provider(0.1, seed)
    with ScriptedServer(calm, keep_requests=False) as server:
        if start(home, home / "calm", server, trials).wait():
            return [(home / "log").read_text()]
    out, dice, scratch_names, kept, killed = home / "stormy", random.Random(seed), set(), set(), 0
    with ScriptedServer(stormy, keep_requests=False) as server:
        for after_replies in sorted(dice.randrange(calm.served["replies"] * 9 // 10) for _ in range(kills)):
            process = start(home, out, server, trials)
            while stormy.served["replies"] < after_replies and process.poll() is None:
                time.sleep(0.01)
            time.sleep(dice.random() / 2)
            process.kill()
            killed += process.wait() == -9
            scratch_names |= {path.name for path in home.glob("cache/layers-*/run-*")}
            kept |= {line for line in finished_lines(out) if b'"outcome":"error"' not in line}
        status = start(home, out, server, trials).wait()
    print(
        f"{len(outcomes(out))} scripted trials, {killed} SIGKILLs, {stormy.served['faults']} provider faults."
    )
    print(f"Replies served: {calm.served['replies']} in peace, {stormy.served['replies']} under faults.")
    checks = {
        f"the last command exited with {status}": status == 0,
        "a batch ended before it could be killed": killed == kills,
        "the outcomes differ": outcomes(out) == outcomes(home / "calm"),
        "a finished trial was lost or run again": kept <= set(finished_lines(out)),
        f"left behind: {(left := leftovers(home, out, scratch_names))}": not left,
    }
    return [problem for problem, holds in checks.items() if not holds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("trials", 200), ("kills", 12), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    folder = Path(tempfile.mkdtemp())
    try:
        problems = main(folder, **vars(parser.parse_args()))
    finally:
        remove(folder)
    print("\n".join(problems) or "Same outcomes, nothing duplicated, nothing left behind.")
    sys.exit(bool(problems))
