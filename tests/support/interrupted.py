"""A trial that is stopped again and again, and continued from its checkpoint each time."""

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.core.errors import CapReached


class Killed(BaseException):
    """Nothing saves on its way out."""


class Allowance:
    """A batch that pauses when it has paid for so many replies."""

    def __init__(self, replies=0):
        self.replies, self.billed = replies, 0

    def charge(self, usage):
        self.billed += usage.replies

    def check(self):
        if self.billed >= self.replies:
            raise CapReached


def with_pauses(play, folder, *scripts, every=1, **options):
    """What the last try played, and how many replies all of them were billed for."""
    account = Allowance(every)
    for _ in range(60):
        try:
            meter = Meter(600, account=account)
            return play(*scripts, meter=meter, checkpoint=folder, **options), account.billed
        except CapReached:
            account.replies += every
    raise AssertionError("it gets no further")
