"""Files that a crash leaves either whole or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """`durable` also withstands a power cut, for a file whose old content must not be lost."""
    # A new name each time: two writers never mix, and no link is written through.
    partial = path.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_whole(path: Path, data: bytes, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)
