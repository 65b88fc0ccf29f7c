"""What a shell knows, carried into a new one.

That is its folders, variables, functions, aliases, options, mask, traps and limits.
"""

import re

from probe_resume.pipeline.sandbox.interface import Shell

_TIMEOUT = 30
_MAX_BYTES = 4 * 2**20
# One quoted word between marks, since a background job may print at the same time. worker.bash has the rest.
_DESCRIBE = r"""{ builtin printf '<shell-state>%q</shell-state>' "$(
for __pr_limit in n s v t; do
    builtin printf 'builtin ulimit -S%s ' $__pr_limit; builtin ulimit -S$__pr_limit
done
for ((__pr_limit = ${#DIRSTACK[@]} - 1; __pr_limit > 0; __pr_limit--)); do
    builtin printf 'builtin pushd -n %q\n' "${DIRSTACK[__pr_limit]}"
done
builtin unset __pr_limit
builtin trap -p
__pr_describe)"; } 2>/dev/null"""
_MARKED = re.compile(r"<shell-state>(?:(\$'(?:[^'\\\n]++|\\.)*+')|.*)</shell-state>", re.DOTALL)


def describe_shell(shell: Shell) -> tuple[str, str]:
    """The state for `restore_shell`, empty where it cannot be had, and what jobs printed meanwhile."""
    output = shell.run(_DESCRIBE, _TIMEOUT, _MAX_BYTES).output
    found = _MARKED.search(output)
    return (found[1] or "", output[: found.start()] + output[found.end() :]) if found else ("", "")


def restore_shell(shell: Shell, state: str) -> None:
    if state:
        shell.run(f"{{ unset -v $(compgen -e); builtin eval {state}; }} >/dev/null 2>&1 || :", _TIMEOUT)
