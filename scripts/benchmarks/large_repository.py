"""A trial that runs `chmod -R` in a repository of 50,000 files, beside the same trial without."""

import tempfile
from pathlib import Path

import probe_resume
from measuring import at_most, median, seconds
from scripted_batch import FIX, batch, write_task

FILES = 50_000
SUFFIXES = (".py", ".txt", ".html")
CHANGES = ("chmod -R u+w .", "chmod -R g+w .", "chmod -R 777 .")  # of no mode, of all, and of the patch


def write_files(folder: Path) -> None:
    for number in range(FILES):
        file = folder / f"package_{number // 2500}/part_{number // 50}/module_{number}{SUFFIXES[number % 3]}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"VALUE_{line} = {number}\n" for line in range(40)))


def processor_seconds(tasks: Path, command: str) -> float:
    return batch(tasks, first=f"{command}; {FIX}").processor_seconds


def seconds_alone(tasks: Path, command: str) -> float:
    """The kernel copies every file up, which no harness on an overlay can spare."""
    with probe_resume.open_task(tasks, "trivial") as task, task.initial.fork() as sandbox:
        return seconds(lambda: sandbox.shell.run(command, 600))


with tempfile.TemporaryDirectory() as home:
    write_files(Path(home, "source"))
    task = write_task(Path(home), in_git=True)
    batch(task)  # builds and validates
    without = median(lambda: processor_seconds(task, ":"), 3)
    for change in CHANGES:
        at_most(f"a trial with {change!r}, beside one without", processor_seconds(task, change), without, 3)
    print(f"     the first of these commands by itself: {seconds_alone(task, CHANGES[0]):.1f} s")
