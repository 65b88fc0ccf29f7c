#!/usr/bin/env python3
"""`grade --backend docker` beside the official SWE-bench harness, on the same images and engine.

    eval "$(scripts/docker-engine start DIR)"
    scripts/benchmarks/docker_peer.py DATA

DATA holds real_tasks/tasks.jsonl and predictions.jsonl. Exits 1 if a verdict differs, or if we are
slower than the harness is without its wait for containers to stop.
"""

import argparse
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any

import docker

from measuring import SIX_TASKS
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.selection import TaskOptions

# The shape of SWE-bench's own scripts, without their conda and `pip install` steps.
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
cd /testbed
git checkout {commit} {files}
git apply -v - <<'END_OF_TESTS'
{test_patch}
END_OF_TESTS
: '>>>>> Start Test Output'
{command}
: '>>>>> End Test Output'
git checkout {commit} {files}
"""
Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def image_rows(source: Path, base_image: str) -> list[Row]:
    """The tasks as rows that both tools read, each with an image of its prepared environment."""
    rows = {row["instance_id"]: row for row in read_rows(source)}
    settings = SandboxSettings(backend="docker", base_image=base_image)
    made = []
    with open_backend(settings) as backend, closing(docker.from_env()) as client:
        for loaded in load_tasks(str(source), TaskOptions(only=SIX_TASKS)):
            row = rows[loaded.task.instance_id]
            image = f"probe-resume-peer:{row['instance_id']}"
            with prepare(loaded.task.environment, backend) as prepared, prepared.initial.fork() as sandbox:
                commit = sandbox.shell.run("git rev-parse HEAD", 60).output.strip()
                variables = prepared.initial.root.launch.env.items()
                settings_line = " ".join(f"{name}={json.dumps(value)}" for name, value in variables)
                recipe = f"FROM {prepared.initial.image.id}\nENV {settings_line}\nENTRYPOINT []\n"
                client.images.build(fileobj=io.BytesIO(recipe.encode()), tag=image, rm=True)
            script = EVAL_SCRIPT.format(
                commit=commit,
                files=" ".join(re.findall(r"(?m)^--- a/(\S+)", row["test_patch"])),
                test_patch=row["test_patch"],
                command=row.pop("environment")["test_command"],
            )
            made.append(row | {"image": image, "eval_script": script, "eval_type": "pass_and_fail"})
    return made


def run(folder: Path, *arguments: object) -> float:
    """Seconds for the whole process."""
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=folder, capture_output=True)
    # At its very end the harness inspects all containers, and fails if another program removes one.
    if done.returncode and not re.search(rb"(?s)in make_run_report.*No such container", done.stderr):
        sys.exit(f"{arguments[0]} failed:\n{done.stderr.decode()[-3000:]}")
    return time.monotonic() - began


def ours(tasks: Path, predictions: object, name: str, workers: int) -> float:
    options = ("--backend", "docker", "--no-validate", "--workers", workers, "--out", name)
    return run(tasks.parent, "probe_resume", "grade", tasks, "--predictions", predictions, *options)


def theirs(tasks: Path, predictions: object, name: str, workers: int) -> float:
    options = ("-d", tasks, "-p", predictions, "--run_id", name, "--max_workers", workers)
    return run(tasks.parent, "swebench.harness.run_evaluation", *options)


def their_verdicts(folder: Path, name: str) -> dict[str, bool]:
    reports = folder.glob(f"logs/*/{name}/*/*/report.json")
    return {task: x["resolved"] for path in reports for task, x in json.loads(path.read_bytes()).items()}


def their_wait(folder: Path, name: str) -> float:
    """Seconds in `docker stop`, by the harness's own logs."""
    waited = 0.0
    for log in folder.glob(f"logs/*/{name}/*/*/run_instance.log"):
        stamps = re.findall(r"(?m)^(.{23}) - INFO - Attempting to (?:stop|remove) container", log.read_text())
        began, ended = map(datetime.fromisoformat, stamps)
        waited += (ended - began).total_seconds()
    return waited


def compare_verdicts(tasks: Path, predictions: list[Row]) -> bool:
    folder = tasks.parent
    ours(tasks, write_rows(folder / "predictions.jsonl", predictions), "graded", 2)
    run(folder, "probe_resume", "export", "graded", "--out", "exported")
    files = sorted(folder.glob("exported/predictions/*.jsonl"))
    names = [f"{folder.name}-{number}" for number in range(len(files))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda file, name: theirs(tasks, file, name, 3), files, names))
    official = {
        (read_rows(file)[0]["model_name_or_path"], task): resolved
        for file, name in zip(files, names, strict=True)
        for task, resolved in their_verdicts(folder, name).items()
    }
    results = read_rows(folder / "graded/results.jsonl")
    mine = {(x["model"], x["instance_id"]): x["outcome"] == "resolved" for x in results}
    asked = [(x["model_name_or_path"], x["instance_id"]) for x in predictions]
    differing = [key for key in asked if key not in official or official[key] != mine[key]]
    for key in differing:
        print(f"{' on '.join(key)}: resolved by us {mine[key]}, by the harness {official.get(key)}")
    same, resolved = len(asked) - len(differing), sum(mine[key] for key in asked)
    print(f"Same verdict on {same} of {len(asked)} exported patches ({resolved} resolved).")
    return not differing


def compare_times(tasks: Path, repeats: int) -> bool:
    folder, timings = tasks.parent, []
    for number in range(repeats):
        name = f"{folder.name}-timed-{number}"
        timings.append(
            (ours(tasks, "gold", name, 1), theirs(tasks, "gold", name, 1), their_wait(folder, name))
        )
        passed = [x["outcome"] == "resolved" for x in read_rows(folder / name / "results.jsonl")]
        if sum(passed) + sum(their_verdicts(folder, name).values()) != 2 * len(SIX_TASKS):
            sys.exit("A reference patch failed, so the times mean nothing.")
    mine = median(our for our, _, _ in timings)
    whole = median(their for _, their, _ in timings)
    busy = median(their - wait for _, their, wait in timings)
    print(f"probe-resume grade        {mine:6.1f} s   (load average {os.getloadavg()[1]:.1f})")
    print(f"swebench                  {whole:6.1f} s   {whole / mine:.2f} times ours")
    print(f"swebench without its wait {busy:6.1f} s   {busy / mine:.2f} times ours")
    return mine < busy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each tool, in turns")
    arguments = parser.parse_args()
    # The harness gives its containers the engine's network, and the private engine has none.
    if not (base_image := os.environ.get("PROBE_RESUME_TEST_BASE_IMAGE")):
        parser.error('start the private engine first: eval "$(scripts/docker-engine start DIR)"')
    os.environ["PROBE_RESUME_CACHE"] = str(SandboxSettings().cache)  # the runs start in another folder
    data = arguments.data / "real_tasks"
    rows = image_rows(data / "tasks.jsonl", base_image)
    predictions = [x for x in read_rows(data / "predictions.jsonl") if x["instance_id"] in SIX_TASKS] + [
        {"instance_id": x["instance_id"], "model_name_or_path": "reference", "model_patch": x["patch"]}
        for x in rows
    ]
    with tempfile.TemporaryDirectory(prefix="peer") as folder:
        tasks = write_rows(Path(folder, "tasks.jsonl"), rows)
        agrees = compare_verdicts(tasks, predictions)  # this also warms both tools
        return 0 if compare_times(tasks, arguments.repeats) and agrees else 1


if __name__ == "__main__":
    sys.exit(main())
