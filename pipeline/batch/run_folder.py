"""The folder that --out names: one command at a time, and each trial in it exactly once."""

import json
import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from probe_resume.pipeline.batch.attempt import ENDING, discard_drafts
from probe_resume.pipeline.batch.job import JOURNALS, TrialKey, key_of, task_folder
from probe_resume.pipeline.batch.manifest import MANIFEST, RunManifest, read_run_manifest
from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.core.errors import BatchStopped, InputError
from probe_resume.pipeline.core.files import replacing, write_whole
from probe_resume.pipeline.core.records import RUN_LOCK, Result
from probe_resume.pipeline.runs.results import read_results
from probe_resume.pipeline.sandbox.interface import Resource

GRADABLE_TASKS = "tasks.jsonl"
TASK_MANIFEST = "task-manifest.json"


class RunFolder(Resource):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_file = path / "results.jsonl"
        self.spend_file = path / "spend.jsonl"
        self._lock = FileLock(path / RUN_LOCK, blocking=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"{path} is in use: another command is running in it.") from None
        except FileExistsError:
            raise InputError(f"Cannot use {path} as a run folder: it is a file.") from None
        except OSError as error:
            raise InputError(f"Cannot use {path} as a run folder: {error.strerror}.") from None

    def close(self) -> None:
        self._lock.release()

    def reconcile(self, new: RunManifest) -> RunManifest:
        """The manifest with which `new` starts or continues here. Refuses to mix unlike results."""
        if not (self.path / MANIFEST).exists():
            self._refuse_to_overwrite(new)
            return new
        old = read_run_manifest(self.path)
        begun = self._begun(old)
        if not (begun or self.spend_file.exists()):  # so a slip in the command can be mended
            remove(self.path / "trials")
            self.results_file.unlink(missing_ok=True)
            return new
        if differences := old.differences(new, begun):
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                "Give the earlier ones to continue it, or choose another --out."
            )
        for name in old.tasks.keys() - begun:
            remove(self.path / task_folder(name))
        return old.continued_by(new)

    def results(self) -> Iterator[Result]:
        return read_results(self.results_file) if self.results_file.exists() else iter(())

    def begin(self, manifest: RunManifest, retried: Collection[TrialKey], tiers: Mapping[str, str]) -> None:
        """Store the manifest, drop the errors that are about to be tried again, and update tiers."""
        write_whole(self.path / MANIFEST, manifest.model_dump_json(indent=1).encode() + b"\n", durable=True)
        self.results_file.touch()

        def is_retried(result: Result) -> bool:
            return result.outcome == "error" and key_of(result) in retried

        def tier_of(result: Result) -> str:
            return tiers.get(result.instance_id, result.tier)

        if not any(is_retried(result) or tier_of(result) != result.tier for result in self.results()):
            return
        with self.results_file.open("rb") as old, replacing(self.results_file, durable=True) as new:
            # The lines themselves are kept, with any column that the user added.
            for result, line in zip(self.results(), filter(bytes.strip, old), strict=True):
                if tier_of(result) != result.tier:
                    line = json.dumps(json.loads(line) | {"tier": tier_of(result)}).encode() + b"\n"
                if not is_retried(result):
                    new.write(line)

    def record(self, result: Result) -> None:
        try:
            with self.results_file.open("ab") as file:
                file.write(result.model_dump_json().encode() + b"\n")
                file.flush()
                if result.actor_usage:  # it was paid for, and its journals go next
                    os.fdatasync(file.fileno())
        except OSError as error:
            with suppress(OSError):
                self._mend_last_line()
            raise BatchStopped(f"Cannot write {self.results_file}: {error.strerror}.") from error
        if result.folder and result.outcome != "error":
            discard_drafts(self.path / result.folder)

    def _begun(self, manifest: RunManifest) -> set[str]:
        """The tasks for which something was scored or paid."""
        self._mend_last_line()
        scored = {result.instance_id for result in self.results() if result.outcome != "error"}
        return {
            name
            for name in manifest.tasks
            if name in scored
            or any(any((self.path / task_folder(name)).glob(f"*/*/{paid}")) for paid in (JOURNALS, ENDING))
        }

    def _mend_last_line(self) -> None:
        """A crash may have torn it, and an editor may have dropped its line end."""
        with suppress(FileNotFoundError), self.results_file.open("r+b") as file:
            [last] = deque(file, maxlen=1) or [b"\n"]
            if not last.endswith(b"\n"):
                try:
                    json.loads(last)
                    file.write(b"\n")
                except ValueError:
                    file.truncate(file.tell() - len(last))

    def _refuse_to_overwrite(self, new: RunManifest) -> None:
        ours = [self.results_file.name, self.spend_file.name, "trials", "report.html"]
        for name in ours + ([GRADABLE_TASKS, TASK_MANIFEST] if new.command == "validate" else []):
            if (self.path / name).exists():
                raise InputError(f"{self.path} holds {name} but no {MANIFEST}. Choose another --out.")
