"""`--backend local`."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.interpreters import find_interpreter
from probe_resume.pipeline.environments.spec import Environment, ImageEnvironment, Source
from probe_resume.pipeline.sandbox.images.root import image_obstacle
from probe_resume.pipeline.sandbox.interface import Backend, Snapshot
from probe_resume.pipeline.sandbox.layers.recipes import (
    Root,
    bare_root,
    borrowed_programs,
    root_of,
    stored_source,
)
from probe_resume.pipeline.sandbox.layers.store import LayerStore
from probe_resume.pipeline.sandbox.local.bubblewrap import UNPRIVILEGED_USER
from probe_resume.pipeline.sandbox.local.sandbox import Host, LocalSnapshot
from probe_resume.pipeline.sandbox.local.watchdog import Watchdog
from probe_resume.pipeline.sandbox.prepare import run_setup_script
from probe_resume.pipeline.sandbox.settings import SandboxSettings

_ALLOW_NAMESPACES = (
    "It needs unprivileged user namespaces. On Ubuntu 24.04 and later, allow them with `sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0`; elsewhere see `sysctl user.max_user_namespaces`; "
    "in a container, run it with --privileged. Or use --backend docker."
)
_ALLOW_OVERLAYS = (
    "It needs Linux 5.14 or later, and --cache on a local disk (ext4, XFS or Btrfs; not NFS, and not "
    "a container's own overlay). Or use --backend docker."
)


class LocalBackend(Backend):
    name = "local"
    _snapshot_type: type[LocalSnapshot] = LocalSnapshot

    def __init__(self, settings: SandboxSettings) -> None:
        store = self._open_store(settings)
        self._host = Host(store, settings, Watchdog(settings, store.root), ThreadPoolExecutor(1, "spawner"))

    def _open_store(self, settings: SandboxSettings) -> LayerStore:
        if sys.platform != "linux":
            raise InputError("The local backend needs Linux. Use --backend docker.")
        if not shutil.which("bwrap"):
            raise InputError("The local backend needs bubblewrap: `sudo apt-get install bubblewrap`.")
        return LayerStore(settings.cache, UNPRIVILEGED_USER if os.geteuid() == 0 else None)

    def check(self) -> None:
        try:
            LocalSnapshot(self._host, bare_root(self._host.store)).fork().close()
        except HarnessFault as fault:
            remedy = _ALLOW_OVERLAYS if "mount: /tmp" in str(fault) else _ALLOW_NAMESPACES
            raise InputError(f"The local backend cannot isolate here ({fault}). {remedy}") from fault

    def obstacle(self, environment: Environment) -> str | None:
        if isinstance(environment, ImageEnvironment):
            return image_obstacle(environment, self._host.store)
        try:
            find_interpreter(environment.python)
        except HarnessFault as missing:
            return str(missing)
        return None

    def host_programs(self, environment: Environment) -> dict[str, str]:
        return {} if isinstance(environment, ImageEnvironment) else borrowed_programs(environment)

    def base(self, environment: Environment) -> Snapshot:
        root = root_of(environment, self._host.store, self._host.limits.cache)
        return self._snapshot_type(self._host, root)

    def derive(self, parent: Snapshot, script: str, timeout: float) -> Snapshot:
        assert isinstance(parent, LocalSnapshot)

        def fill(layer: Path) -> None:
            with parent.fork() as sandbox:
                run_setup_script(sandbox.shell, script, timeout)
                sandbox.copy_changes_to(layer)

        layer = self._host.store.layer(digest(parent.identity, script), fill)
        return self._snapshot_type(self._host, Root((*parent.root.layers, layer), parent.root.launch))

    def add_source(self, parent: Snapshot, source: Source) -> Snapshot:
        assert isinstance(parent, LocalSnapshot)
        added = stored_source(source, parent.workdir, self._host.store, self._host.limits.cache)
        return self._snapshot_type(self._host, Root((*parent.root.layers, *added), parent.root.launch))

    def sweep(self) -> None:
        self._host.store.sweep()

    def close(self) -> None:
        self._host.watchdog.close()
        self._host.store.close()
        self._host.spawner.shutdown()
