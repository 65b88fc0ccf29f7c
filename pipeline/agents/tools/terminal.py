"""The keystroke tool: a tmux session, driven through nothing but a shell."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from shlex import quote

from probe_resume.pipeline.agents.tools.arguments import Keystrokes
from probe_resume.pipeline.agents.tools.console import Console
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.interface import Snapshot
from probe_resume.pipeline.sandbox.layers.host_tools import borrowed_program

LONGEST_WAIT = 60
_HOME = "/opt/borrowed-tmux"
_WRAPPER_PATH = "/usr/local/bin/tmux"
BORROWED_PATHS = (_HOME, _WRAPPER_PATH)
_SECONDS_TO_START = 60
_KEY_NAME = re.compile(
    r"(?:[CM]-)+[!-:<-~]|(?:[CMS]-)*"
    r"(?:Enter|Escape|Tab|BTab|BSpace|Space|Up|Down|Left|Right|Home|End|PageUp|PageDown|Delete|F[1-9]|F1[0-2])"
)

# A subshell, so that the agent's own variables and options neither change nor matter.
_SCRIPT = """(
set +eux
[ -w /tmp ] || export TMUX_TMPDIR=/dev/shm
if ! tmux has-session -t {session} 2>/dev/null; then
  tmux -u -f /dev/null new-session -d -s {name} -x 160 -y 40 env -u LOCPATH bash --noprofile --norc || exit
  # Keys typed before the prompt appears would be echoed twice.
  for _ in {{1..50}}; do [ -n "$(tmux capture-pane -p -t {session}:)" ] && break; sleep 0.1; done
fi
{send} || exit
sleep {seconds:.3f}
if screen=$(tmux -u capture-pane -p -t {session}: 2>/dev/null); then printf '%s\\n' "$screen"
else echo 'The terminal has closed. The next call opens a new one.'; fi
)"""


@contextmanager
def with_tmux(initial: Snapshot) -> Iterator[Snapshot]:
    """`initial`, or that state with tmux added. Raises HarnessFault where it cannot have one.

    Few task images have tmux and none can install it, so this machine's is borrowed.
    """
    with initial.fork() as sandbox:
        has_own = sandbox.shell.run("tmux -V", _SECONDS_TO_START).exit_code == 0
    if has_own:
        yield initial
        return
    with initial.fork(borrowed_program("tmux", _HOME, _WRAPPER_PATH)) as sandbox:
        tried = sandbox.shell.run("tmux -V", _SECONDS_TO_START)
        if tried.exit_code:
            raise HarnessFault(f"--terminal needs tmux in the task's image: {tried.output.strip()}")
        equipped = sandbox.snapshot()
    with equipped:
        yield equipped


def type_and_look(console: Console, call: Keystrokes) -> str:
    """Send the keystrokes, wait, and return the screen."""
    shown = call.model_dump_json(include=set(Keystrokes.model_fields), exclude_defaults=True)
    result = console.run_as("terminal", shown, script_for(call), timeout=LONGEST_WAIT + 30)
    return "The terminal did not answer." if result.timed_out else result.output.rstrip() or "(blank screen)"


def script_for(call: Keystrokes) -> str:
    session = quote(f"={call.session}")
    if not call.keystrokes:
        send = ":"
    elif _KEY_NAME.fullmatch(call.keystrokes):
        send = f"tmux send-keys -t {session}: {quote(call.keystrokes)}"
    else:  # as an argument, text would be limited in length, and a final semicolon would be lost
        paste = f"tmux load-buffer -b typed - \\; paste-buffer -d -b typed -t {session}:"
        send = f"printf %s {quote(call.keystrokes)} | {paste}"
    seconds = min(call.seconds, LONGEST_WAIT)
    return _SCRIPT.format(name=quote(call.session), session=session, send=send, seconds=seconds)
