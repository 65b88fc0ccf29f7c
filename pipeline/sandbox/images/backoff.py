"""Waits out a busy registry."""

import random
import re
import time
from collections.abc import Callable

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.sandbox.interruption import check_interruption

_PAUSES = (5, 20, 60, 180, 600)
# Complaints quote the image's name, so these are phrases that a name cannot hold.
_MAY_PASS = re.compile(
    r"too ?many ?requests|rate limit|(?:status|code|HTTP|registry):? (?:429|5\d\d)|connection reset| EOF\b"
    r"|(?:i/o|handshake) timeout|timed out|temporary failure|stream error",
    re.IGNORECASE,
)
_NEEDS_LOGIN = re.compile(r"unauthorized|denied|authentication required|too ?many ?requests", re.IGNORECASE)
_LOG_IN = " Check the name, or log in with `docker login` or `skopeo login`."


@phase("pulling")
def pull_patiently(image: str, attempt: Callable[[], str | None]) -> None:
    """`attempt` returns its complaint, if it fails."""
    pauses = iter(_PAUSES)
    while complaint := attempt():
        if not (_MAY_PASS.search(complaint) and (pause := next(pauses, 0))):
            advice = _LOG_IN if _NEEDS_LOGIN.search(complaint) else ""
            raise HarnessFault(f"{image} could not be pulled: {complaint}{advice}")
        wait(pause * random.uniform(0.75, 1.25))


@phase("waiting out a fault of the registry")
def wait(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        check_interruption()
        time.sleep(min(left, 0.25))
