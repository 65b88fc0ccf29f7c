from contextlib import closing

import pytest

from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.docker.engine import Engine


@pytest.fixture(scope="session")
def engine(docker_settings):
    with closing(Engine()) as engine:
        yield engine


@pytest.fixture
def own_settings(docker_settings, tmp_path):
    """With a cache of its own, so that freeing it disturbs no other test."""
    return docker_settings.model_copy(update={"cache": tmp_path / "cache"})


@pytest.fixture
def own_backend(own_settings):
    with open_backend(own_settings) as backend:
        yield backend
        backend.free_cache()


@pytest.fixture(scope="session")
def plain(docker_settings):
    """The base image, as a prepared state."""
    environment = ImageEnvironment(image=docker_settings.base_image, workdir="/srv")
    with open_backend(docker_settings) as backend, backend.base(environment) as snapshot:
        yield snapshot
