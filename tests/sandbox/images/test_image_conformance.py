"""The conformance suite's checks of isolation and snapshots, on an unpacked image."""

import pytest

from probe_resume.conformance import TestIsolation, TestSnapshots, sandbox
from probe_resume.conformance.checks import require_isolation
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings

__all__ = ["TestIsolation", "TestSnapshots", "sandbox"]


@pytest.fixture(scope="module")
def start(backend, lookalikes):
    with prepare(lookalikes.swebench().load().task.environment, backend) as prepared:
        require_isolation(prepared.initial)
        yield prepared.initial


@pytest.fixture
def backend_settings(cache):
    return SandboxSettings(backend="local", cache=cache)
