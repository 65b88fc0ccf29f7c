"""What a strategy needs from an actor, ours or anyone's."""

from typing import Protocol

from probe_resume.pipeline.sandbox.interface import Shell


class GaveUp(Exception):
    """The actor ended without a claim. The argument says why in one word, such as "refused"."""


class Actor(Protocol):
    def work(self, shell: Shell, feedback: str | None) -> str:
        """Work until a completion claim, and return its summary.

        `feedback` is None at first, and after a rejection it is the critic's.
        Raises GaveUp, Wrecked, or whatever the model or the meter raises.
        """
