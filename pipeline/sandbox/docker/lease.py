"""Marks what a run has in the engine, so that it can be removed when the run ends, however it ends.

Each container and snapshot is labelled with the path of a folder that its run keeps locked. The
kernel drops that lock when the run dies.
"""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError
from filelock import FileLock

from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.docker.engine import Engine, engine_faults
from probe_resume.pipeline.sandbox.layers.store import is_in_use

RUN_LABEL = "probe-resume.run"  # empty on cached images, which belong to no run


class Lease:
    """`home` has a random name, so that no other machine that shares the engine has the same path."""

    def __init__(self, engine: Engine, home: Path) -> None:
        self._engine = engine
        self._runs = home / "runs"
        self._runs.mkdir(exist_ok=True)
        self._sweep_lock = FileLock(home / "sweep.lock")
        self.folder = self._runs / secrets.token_hex(4)  # also for scratch files
        with self._sweep_lock:
            self.folder.mkdir()
            self._alive: int | None = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._alive, fcntl.LOCK_EX)

    def labels(self) -> dict[str, str]:
        if self._alive is None:
            raise HarnessFault("the backend was closed")
        return {RUN_LABEL: str(self.folder)}

    def sweep(self) -> None:
        """Runs that are not of this machine may be alive, so they are left alone."""
        with engine_faults("remove what dead runs left"):
            filters = {"label": RUN_LABEL}
            api = self._engine.api
            labelled = [*api.containers(all=True, filters=filters), *api.images(all=True, filters=filters)]
            runs = {Path(label) for item in labelled if (label := item["Labels"][RUN_LABEL])}
            with self._sweep_lock:
                ours = [run for run in {*runs, *self._runs.iterdir()} if os.access(run.parent, os.W_OK)]
                dead = [run for run in ours if not is_in_use(run)]
            for run in dead:
                self._remove_all_of(run)
                if run.parent == self._runs:
                    remove(run)

    def close(self) -> None:
        alive, self._alive = self._alive, None
        if alive is not None:
            with suppress(HarnessFault), engine_faults("clean up"):  # the next sweep will
                self._remove_all_of(self.folder)
            remove(self.folder)
            os.close(alive)

    def _remove_all_of(self, run: Path) -> None:
        api, filters = self._engine.api, {"label": f"{RUN_LABEL}={run}"}
        for container in api.containers(all=True, filters=filters):
            with suppress(APIError):  # another sweep was quicker
                api.remove_container(container["Id"], force=True, v=True)
        # An image goes only after its children, and nothing says which those are on every engine.
        left = {image["Id"] for image in api.images(all=True, filters=filters)}
        while gone := {image for image in left if remove_image(self._engine, image)}:
            left -= gone


def remove_image(engine: Engine, reference: str) -> bool:
    """False where something still needs it. Its parents stay, since they may be the user's."""
    try:
        engine.api.remove_image(reference, noprune=True)
    except APIError as error:
        return error.status_code == 404
    return True
