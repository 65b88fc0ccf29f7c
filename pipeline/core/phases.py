"""Lets slow code say what it is doing, to whoever watches the trial that its thread works for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_log = logging.getLogger(__name__)
_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=_log.debug)
_current: ContextVar[str] = ContextVar("current", default="starting")


@contextmanager
def reporting_phases(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Phases nest: when this one ends, the one around it is reported again."""
    token = _current.set(name)
    try:
        _listener.get()(name)
        yield
    finally:
        _current.reset(token)
    _listener.get()(_current.get())
