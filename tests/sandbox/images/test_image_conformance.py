"""The conformance suite's checks of isolation and snapshots, on an unpacked image."""

import pytest
from sandbox.test_conformance import TestIsolation, TestSnapshots, require_isolation

from probe_resume.pipeline.sandbox.prepare import prepare

__all__ = ["TestIsolation", "TestSnapshots"]


@pytest.fixture(scope="module")
def start(backend, lookalikes):
    with prepare(lookalikes.swebench().load().task.environment, backend) as prepared:
        require_isolation(prepared.initial)
        yield prepared.initial


@pytest.fixture
def sandbox(start):
    with start.fork() as sandbox:
        yield sandbox
