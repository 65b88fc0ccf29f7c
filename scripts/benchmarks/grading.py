"""The whole `grade` process, beside its tests in plain virtual environments. Usage: grading.py TASKS"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import COMMAND, SIX_TASKS, at_most, process
from probe_resume import read_results
from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.environments.interpreters import find_interpreter
from probe_resume.pipeline.environments.sources import write_source
from probe_resume.pipeline.environments.tools import uv
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.selection import TaskOptions

ROUNDS = 7
SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc")
TIMED = 'TIMEFORMAT=%R; time { eval "$1"; } >/tmp/log 2>&1; grep -q "pass\\|^OK" /tmp/log'


def graded(tasks: str) -> float:
    flags = ["--predictions=gold", "--no-validate", "--workers=1", *(f"--only={name}" for name in SIX_TASKS)]
    with tempfile.TemporaryDirectory() as out:
        took = process(*COMMAND, "grade", tasks, *flags, "--out", out).seconds
        assert [result.outcome for result in read_results(Path(out))] == ["resolved"] * len(SIX_TASKS)
    return took


def plain_command(loaded: LoadedTask, folder: Path) -> list[str]:
    """Prints the seconds that the tests take on plain folders. Their isolation is not timed."""
    environment, key, source, venv = loaded.task.environment, loaded.key, folder / "source", folder / "venv"
    python = find_interpreter(environment.python)
    folder.mkdir()
    write_source(environment.source, default_cache(), source)
    for patch in (key.reference_patch, key.test_patch):
        subprocess.run(["patch", "--silent", "-p1"], input=patch, cwd=source, check=True)
    uv("venv", "--python", python.executable, venv).check_returncode()
    uv("pip", "install", "--link-mode=copy", "--python", venv, *environment.requirements).check_returncode()
    variables = {"PATH": f"{venv}/bin:{os.defpath}", "HOME": "/tmp", **environment.env}
    return [
        *(
            "bwrap",
            "--unshare-all",
            "--die-with-parent",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--tmpfs",
            "/tmp",
        ),
        *(word for path in (*SYSTEM, python.prefix) for word in ("--ro-bind-try", path, path)),
        *("--bind", str(venv), str(venv), "--bind", str(source), "/testbed", "--chdir", "/testbed"),
        *("env", "-i", *(f"{name}={value}" for name, value in variables.items())),
        *("bash", "-c", TIMED, "timed", key.test_command),
    ]


def plain_seconds(command: list[str]) -> float:
    return float(subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, check=True).stderr)


def main(tasks: str) -> None:
    with tempfile.TemporaryDirectory() as home:
        six = load_tasks(tasks, TaskOptions(only=SIX_TASKS))
        commands = [plain_command(loaded, Path(home, loaded.task.instance_id)) for loaded in six]
        rounds = [(graded(tasks), sum(map(plain_seconds, commands))) for _ in range(1 + ROUNDS)]
    warm = rounds[1:]
    at_most("grade, beside the tests in plain environments", *map(median, zip(*warm, strict=True)), 1.25)


main(sys.argv[1])
