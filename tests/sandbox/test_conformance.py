"""The conformance suite, on each of our backends."""

import pytest

from probe_resume.conformance import *  # noqa: F403


@pytest.fixture(scope="session")
def backend_settings(any_settings):
    return any_settings


@pytest.fixture(scope="session")
def start_environment(shop_environment):
    """The same repository, which other tests have already built."""
    return shop_environment
