"""Numbers and outside text as people read them."""

import re

from probe_resume.pipeline.report.bootstrap import Estimate

SCRIPTED = "Scripted: the replies were written beforehand, so these figures measure no model."
# Controls other than tab and line feed, and the marks that reorder text.
_DECEPTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def scripted_notes(is_scripted: bool) -> list[str]:
    return [SCRIPTED] if is_scripted else []


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def points(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:+.1f}"


def rate_with_interval(rate: Estimate) -> str:
    if rate.low is None or rate.high is None:
        return "n/a"
    return f"{percent(rate.rate)} [{100 * rate.low:.1f}, {100 * rate.high:.1f}]"


def change_with_interval(change: Estimate) -> str:
    if change.rate is None:
        return "n/a"
    return f"{points(change.rate)} [{points(change.low)}, {points(change.high)}]"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 1 else f"${amount:,.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def spelled_out(text: str) -> str:
    """Lines of text, with control and direction characters spelled out so that they do nothing."""
    return _DECEPTIVE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
