"""`--backend live`."""

import os
import shutil
import sys

from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.sandbox.layers.host_tools import CHECK_TOOLS
from probe_resume.pipeline.sandbox.layers.recipes import bare_root
from probe_resume.pipeline.sandbox.layers.store import LayerStore
from probe_resume.pipeline.sandbox.live.cgroups import cgroup_name, remove_cgroups, remove_when_we_end
from probe_resume.pipeline.sandbox.live.sandbox import FilesSnapshot
from probe_resume.pipeline.sandbox.local.backend import LocalBackend
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.sandbox.shell.launch import SYSTEM_PATH

_INSTALL = "`sudo scripts/install-criu`, in a checkout of probe-resume, installs runc and CRIU 4.2.1."
_OTHER_NEEDS = (
    "It also needs a kernel with checkpoint support and nftables, --cache on a local disk, and in a "
    "container, --privileged."
)


class LiveBackend(LocalBackend):
    """Prepares and caches layers as the local backend does."""

    name = "live"
    _snapshot_type = FilesSnapshot

    def __init__(self, settings: SandboxSettings) -> None:
        super().__init__(settings)
        self._sweeper = remove_when_we_end(cgroup_name(self._host.store.scratch))

    def _open_store(self, settings: SandboxSettings) -> LayerStore:
        if sys.platform != "linux" or os.geteuid() != 0:
            raise InputError(f"The live backend needs Linux, and must be run as root. {_INSTALL}")
        if missing := [name for name in ("runc", "criu", "ip") if not shutil.which(name, path=SYSTEM_PATH)]:
            raise InputError(f"The live backend needs {' and '.join(missing)}. {_INSTALL}")
        return LayerStore(settings.cache, users=None)

    def check(self) -> None:
        """`criu check` passes for releases that then cannot dump, so this really forks a process."""
        try:
            with FilesSnapshot(self._host, bare_root(self._host.store, CHECK_TOOLS)).fork() as sandbox:
                sandbox.shell.run("sleep 3600 &", 60)
                with sandbox.snapshot() as snapshot, snapshot.fork() as fork:
                    if fork.shell.run("kill -0 $!", 60).exit_code:
                        raise HarnessFault("a background job did not arrive in the fork")
        except (HarnessFault, Wrecked) as fault:
            raise InputError(f"Live forks do not work here ({fault}). {_INSTALL} {_OTHER_NEEDS}") from fault

    def sweep(self) -> None:
        self._host.store.sweep(lambda scratch: remove_cgroups(cgroup_name(scratch)))

    def close(self) -> None:
        super().close()
        if self._sweeper.returncode is None:
            self._sweeper.communicate()
