import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import BACKENDS, SandboxSettings
from support.needs import lacking, require
from support.shop import PYTEST, PYTHON, write_shop

pytest_plugins = ["support.lookalikes", "support.runners"]
# A job in the background starts with SIGINT ignored, and the sandboxes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
SLOW_FIXTURES = {"docker_settings", "live_settings", "runner_images", "shared_data"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of the Docker and live backends and of real data are slow, whatever they do."""
    for item in items:
        backend = item.callspec.params.get("any_settings") if hasattr(item, "callspec") else None
        if backend in ("docker", "live") or not SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Shared by xdist's workers, which also exercises concurrent builds."""
    if chosen := os.environ.get("PROBE_RESUME_TEST_CACHE"):
        return Path(chosen)
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"


@pytest.fixture(scope="session")
def backend(cache):
    with open_backend(SandboxSettings(backend="local", cache=cache)) as backend:
        yield backend


def settings_or_skip(name, cache):
    base_image = os.environ.get("PROBE_RESUME_TEST_BASE_IMAGE")
    settings = SandboxSettings(
        backend=name, cache=cache, **({"base_image": base_image} if base_image else {})
    )
    try:
        if name == "docker" and not base_image:  # never the developer's own engine
            raise InputError('Start the private engine first: eval "$(scripts/docker-engine start DIR)"')
        open_backend(settings).close()
    except InputError as problem:
        if name == "local":
            raise
        lacking(str(problem))
    return settings


@pytest.fixture(scope="session", params=BACKENDS)
def any_settings(request, cache):
    """Settings for each backend in turn."""
    return settings_or_skip(request.param, cache)


@pytest.fixture(scope="session")
def docker_settings(cache):
    return settings_or_skip("docker", cache)


@pytest.fixture(scope="session")
def live_settings(cache):
    return settings_or_skip("live", cache)


@pytest.fixture(scope="session")
def any_backend(any_settings):
    with open_backend(any_settings) as backend:
        yield backend


@pytest.fixture(scope="session")
def shop_environment(tmp_path_factory):
    folder = write_shop(tmp_path_factory.mktemp("shop"))
    return BuiltEnvironment(source=FolderSource(folder=folder), python=PYTHON, requirements=(PYTEST,))


@pytest.fixture(scope="session")
def initial(backend, shop_environment):
    with prepare(shop_environment, backend) as prepared:
        yield prepared.initial


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("PROBE_RESUME_TEST_DATA")):
        pytest.skip("PROBE_RESUME_TEST_DATA does not name a folder of real benchmark data")
    return Path(folder)


@pytest.fixture(scope="session")
def cli(cache):
    def run(*args, env=None, cwd=None):
        variables = os.environ | {"PROBE_RESUME_CACHE": str(cache), "OPENAI_API_KEY": "sk-test"} | (env or {})
        return subprocess.run(
            [sys.executable, "-m", "probe_resume", *map(str, args)],
            env={name: value for name, value in variables.items() if value is not None},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=900,
        )

    return run
