"""Paths and names as users give them."""

import os
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError


def user_path(given: str | Path) -> Path:
    """A shell leaves `~` alone in `--out=~/a` and in quotes, and nobody wants a folder of that name."""
    return Path(os.path.expanduser(given))


def require_utf8(text: str, what: str) -> None:
    """Manifests are JSON, which cannot hold the stray bytes that an argument or a file's name can."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not valid UTF-8.") from None
