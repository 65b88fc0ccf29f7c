"""Connects this process's terminal, or its output, to a program in a sandbox.

It uses the sandbox's shell and nothing else, so it suits every backend, and the sandbox never holds
a descriptor of the user's terminal.
"""

import base64
import os
import select
import sys
import termios
import tty
from collections.abc import Callable
from pathlib import Path
from shlex import quote

from probe_resume.pipeline.sandbox.interface import Entry, Files, Shell, Snapshot, Wrecked
from probe_resume.pipeline.sandbox.layers.host_tools import borrowed_program

_PIPES = "/dev/shm/.attached"
_BORROWED = "/opt/borrowed-script"
_TERM = "xterm-256color"
_SECONDS = 60
_PAUSES = (0.005, 0.1)  # between two looks for output: right after some, and at most
# Without job control, a job would ignore Ctrl-C.
_START = f"""mkdir {_PIPES} && mkfifo {_PIPES}/{{0,1,2}} &&
exec 80<>{_PIPES}/0 81<>{_PIPES}/1 82<>{_PIPES}/2 &&
(set -m; {{ (set +m; eval %s) <&80 >&81 2>&82 80>&- 81>&- 82>&-; echo $? >{_PIPES}/status; }} &) >/dev/null"""
# The status is read first, so that no output can come between the last look and the end.
_LOOK = f"""__status=; read -r __status 2>/dev/null <{_PIPES}/status
for __n in 1 2; do
  read -t 0 -u 8$__n && __status= && echo "$__n $(dd bs=65536 count=1 2>/dev/null <&8$__n | base64 -w0)"
done
echo "status $__status"
"""
_BASH = f"""{{ declare -f; echo "PS1='\\w# '; tty >{_PIPES}/tty; stty rows %d cols %d"; }} >{_PIPES}/rc
export TERM={_TERM} TERMINFO_DIRS=:{_BORROWED}/terminfo SHELL=/bin/bash
$(command -v script || echo {_BORROWED}/run) -qc \\
  '/bin/bash --rcfile {_PIPES}/rc; echo $? >{_PIPES}/exit' /dev/null
exit "$(cat {_PIPES}/exit)"
"""


def run_command(state: Snapshot, command: str) -> int:
    """Run it in a fork, with no input. Returns its exit status."""
    with state.fork() as sandbox:
        return _relay(sandbox.shell, f"exec </dev/null\n{command}", _wait)


def run_terminal(state: Snapshot) -> int:
    """An interactive bash in a fork. Returns its exit status."""
    size = os.get_terminal_size(sys.stdin.fileno())

    def typed(pause: float) -> str:
        nonlocal size
        if size != (now := os.get_terminal_size(sys.stdin.fileno())):
            size = now
            return f'stty -F "$(<{_PIPES}/tty)" rows {size.lines} cols {size.columns}\n'
        if not select.select([sys.stdin], [], [], pause)[0]:
            return ""
        if not (keys := os.read(sys.stdin.fileno(), 4096)):
            raise EOFError
        return "printf '" + "".join(f"\\x{byte:02x}" for byte in keys) + "' >&80\n"

    with state.fork(_terminal_files(state)) as sandbox:
        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setraw(sys.stdin, termios.TCSANOW)
            return _relay(sandbox.shell, _BASH % (size.lines, size.columns), typed)
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _relay(shell: Shell, command: str, next_input: Callable[[float], str]) -> int:
    """`next_input` waits at most so long, and gives a command that passes on what came."""
    if (started := shell.run(_START % quote(command), _SECONDS)).exit_code:
        raise Wrecked(started.output.strip())
    pause = 0.0
    while True:
        given = next_input(pause)
        pause = _PAUSES[0] if given else min(_PAUSES[1], pause * 1.2 + _PAUSES[0])
        for line in shell.run(given + _LOOK, _SECONDS, 2**20).output.splitlines():
            source, _, data = line.partition(" ")
            if source == "status" and data.isdecimal():
                return int(data)
            if stream := {"1": sys.stdout, "2": sys.stderr}.get(source):
                stream.buffer.write(base64.b64decode(data))
                stream.buffer.flush()
                pause = 0


def _wait(seconds: float) -> str:
    select.select([], [], [], seconds)
    return ""


def _terminal_files(state: Snapshot) -> Files:
    """`script` makes the pseudo-terminal. Where the image has none, this machine's is borrowed."""
    with state.fork() as sandbox:
        has_own = sandbox.shell.run("command -v script", _SECONDS).exit_code == 0
    files = {} if has_own else dict(borrowed_program("script", _BORROWED, f"{_BORROWED}/run"))
    for folder in ("/lib/terminfo/x", "/usr/share/terminfo/x"):
        if (description := Path(folder, _TERM)).is_file():
            files[f"{_BORROWED}/terminfo/x/{_TERM}"] = Entry(description.read_bytes())
    return files
