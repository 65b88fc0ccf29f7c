"""The conformance suite, on each of our backends."""

import os

import pytest

from probe_resume.conformance import *  # noqa: F403


@pytest.fixture(scope="session")
def backend_settings(any_settings):
    return any_settings


@pytest.fixture(scope="session")
def start_environment(shop_environment):
    """The same repository, which other tests have already built."""
    return shop_environment


@pytest.fixture(scope="session")
def state_limits(any_settings):
    return {"attributes", "details"} if any_settings.backend == "docker" else set()


@pytest.fixture(scope="session")
def seeds(any_settings):
    usual = 1 if any_settings.backend == "docker" else 4
    return range(int(os.environ.get("PROBE_RESUME_TEST_SEEDS", usual)))
