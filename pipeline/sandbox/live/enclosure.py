"""The private namespaces that runc and CRIU work in, one set for each container.

The overlay is mounted only here. The first process does nothing but wait for its input to close. It
then ends, and the kernel kills all that is inside, so nothing outlives us however we die.
"""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.local.bubblewrap import HOST_VARIABLES
from probe_resume.pipeline.sandbox.shell.launch import SYSTEM_PATH

_VARIABLES = {"PATH": SYSTEM_PATH, **HOST_VARIABLES}
_FIRST_PROCESS = """set -e
read -r pid_on_host _ </proc/self/stat
mount -nc -t proc proc /proc
# CRIU keeps what it has learnt about the kernel only on a tmpfs.
[[ $(</proc/mounts) == *" /run tmpfs "* ]] || mount -nc -t tmpfs run /run
# A restored container is handed this /dev/null, and a `chmod -R` there must not reach the host's.
mount -nc -t tmpfs null "$2"
mknod -m 666 "$2/null" c 1 3
mount -nc --bind "$2/null" /dev/null
mount -nc -t overlay -o "nodev,$1" overlay "$2"
ip link set lo up
echo "$pid_on_host"
read -r _
"""
# Commands stay out of its network: CRIU holds back packets on restore only in a network other than its own.
_NAMESPACES = {"mount": "mnt", "pid": "pid"}


class Enclosure:
    def __init__(self, store: Path, overlay_options: str, mount_point: Path, under: int | None) -> None:
        """With `under`, it shares the network of that process, which can see it and cannot be seen."""
        unshare = ["unshare", "--mount", "--pid", "--fork"]
        prefix = (
            ["nsenter", f"--target={under}", "--pid", "--net", *unshare] if under else [*unshare, "--net"]
        )
        arguments = [overlay_options, str(mount_point.relative_to(store))]
        self._namespaces: list[str] = []
        self._open = ExitStack()
        self._process = self._open.enter_context(
            subprocess.Popen(
                [*prefix, "bash", "-c", _FIRST_PROCESS, "enclosure", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=store,
                env=_VARIABLES,
                start_new_session=True,
            )
        )
        try:
            self._hold_namespaces()
        except BaseException:
            self.close()
            raise

    def _hold_namespaces(self) -> None:
        """By descriptor, since a process id could come to mean another process."""
        assert self._process.stdout
        answer = self._process.stdout.readline().decode(errors="replace").strip()
        if not answer.isdigit():
            raise HarnessFault(f"the sandbox did not start: {answer}")
        self._first = int(answer)
        for option, name in _NAMESPACES.items():
            descriptor = os.open(f"/proc/{self._first}/ns/{name}", os.O_RDONLY)
            self._open.callback(os.close, descriptor)
            self._namespaces.append(f"--{option}=/proc/{os.getpid()}/fd/{descriptor}")

    def run(self, argv: list[str], stdin: int, stdout: int, timeout: float) -> int:
        return subprocess.run(
            ["nsenter", *self._namespaces, *argv],
            stdin=stdin,
            stdout=stdout,
            stderr=stdout,
            env=_VARIABLES,
            start_new_session=True,  # Ctrl-C must not leave a container half paused
            timeout=timeout,
        ).returncode

    def path(self, inside: str) -> Path:
        return Path(f"/proc/{self._first}/root{inside}")

    def adopted(self) -> list[int]:
        """The processes that finished commands left running, by their ids on the host."""
        return [
            int(pid) for pid in Path(f"/proc/{self._first}/task/{self._first}/children").read_text().split()
        ]

    def end(self) -> None:
        """Kill all that is inside, without waiting."""
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        self._open.close()
