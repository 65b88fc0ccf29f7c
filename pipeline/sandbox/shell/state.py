"""What a shell knows (its directory, variables, functions and aliases), carried into a new one."""

import re

from probe_resume.pipeline.sandbox.interface import Shell

_TIMEOUT = 30
_MAX_BYTES = 4 * 2**20
# One quoted word between marks, since a background job may print at the same time.
_DESCRIBE = r"""{ builtin printf '<shell-state>%q</shell-state>' "$(
builtin set +eux; builtin declare -p; builtin declare -f; builtin alias -p; builtin umask -p
builtin printf 'builtin cd -- %q\n' "$PWD")"; } 2>/dev/null"""
_MARKED = re.compile(r"<shell-state>(?:(\$'(?:[^'\\\n]++|\\.)*+')|.*)</shell-state>", re.DOTALL)


def describe_shell(shell: Shell) -> tuple[str, str]:
    """The state for `restore_shell`, empty where it cannot be had, and what jobs printed meanwhile."""
    output = shell.run(_DESCRIBE, _TIMEOUT, _MAX_BYTES).output
    found = _MARKED.search(output)
    return (found[1] or "", output[: found.start()] + output[found.end() :]) if found else ("", "")


def restore_shell(shell: Shell, state: str) -> None:
    if state:
        shell.run(f"{{ unset -v $(compgen -e); builtin eval {state}; }} >/dev/null 2>&1 || :", _TIMEOUT)
