"""A trial that runs `chmod -R` in a repository of 50,000 files, beside the same trial without."""

import tempfile
from pathlib import Path

from measuring import at_most, median
from scripted_batch import FIX, batch, write_task

FILES = 50_000
SUFFIXES = (".py", ".txt", ".html")
ROUNDS = 3


def write_files(folder: Path) -> None:
    for number in range(FILES):
        file = folder / f"package_{number // 2500}/part_{number // 50}/module_{number}{SUFFIXES[number % 3]}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"VALUE_{line} = {number}\n" for line in range(40)))


def processor_seconds(tasks: Path, command: str) -> float:
    return median(lambda: batch(tasks, first=f"{command}; {FIX}").processor_seconds, ROUNDS)


with tempfile.TemporaryDirectory() as home:
    write_files(Path(home, "source"))
    task = write_task(Path(home), in_git=True)
    batch(task)  # builds and validates
    without = processor_seconds(task, ":")
    for change in ("chmod -R u+w .", "chmod -R 777 ."):
        at_most(f"a trial with {change!r}, beside one without", processor_seconds(task, change), without, 3)
