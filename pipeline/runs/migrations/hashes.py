"""How formats 1 and 2 hashed a task and a command-line agent.

A stored hash cannot be converted without the thing itself. So it is marked when it is read, and
whatever is checked against a marked hash is hashed in the earlier way too.
"""

from collections.abc import Sequence
from typing import Any

from probe_resume.pipeline.core.plain import digest

_MARK = "format-2:"
_IMAGE_SHELL = "if [ -r ~/.bashrc ]; then . ~/.bashrc; unalias -a; fi"
_AGENT_DEFAULTS = {"setup": "", "requirements": (), "excludes": ()}
_AGENT_KEYS = ("start", "resume", "setup", "requirements", "excludes", "npm", "apis", "save_delay")


def marked(earlier_hash: str) -> str:
    return _MARK + earlier_hash


def marked_like(content_hash: str, like: str | None) -> str:
    """A hash that every format makes in the same way, in a form that can be compared with `like`."""
    return marked(content_hash) if _is_marked(like) else content_hash


def are_known_to_differ(one: str | None, other: str | None) -> bool:
    """Whether two hashes show different content. Hashes that were made in different ways show nothing."""
    if one and other and _is_marked(one) != _is_marked(other):
        return False
    return one != other


def hash_task(task: dict[str, Any], rest: Sequence[object], like: str | None) -> str:
    """The hash of a task's fields and the rest of its content, made in the way that `like` was."""
    if not _is_marked(like):
        return digest(task, *rest)
    earlier = {name: value for name, value in task.items() if name not in ("memory_mb", "disk_mb")}
    if task["environment"].get("shell_setup") == _IMAGE_SHELL:
        earlier["environment"] = dict(task["environment"])
        del earlier["environment"]["shell_setup"]
    return marked(digest(earlier, *rest))


def hash_agent(spec: dict[str, Any], files: str, like: str | None) -> str:
    """The hash of the keys that an agent's file sets and of its files, made in the way that `like` was."""
    if not _is_marked(like):
        return digest(spec, files)
    filled_in = _AGENT_DEFAULTS | spec
    earlier = {name: filled_in[name] for name in _AGENT_KEYS if name in filled_in}
    return marked(digest(earlier | spec, files))


def _is_marked(stored: str | None) -> bool:
    return stored is not None and stored.startswith(_MARK)
