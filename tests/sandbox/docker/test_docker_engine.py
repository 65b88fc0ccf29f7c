from contextlib import closing

import pytest

from probe_resume.pipeline.sandbox.docker.engine import Engine


@pytest.mark.usefixtures("docker_settings")
def test_calls_over_the_socket_never_scan_the_environment(monkeypatch):
    with closing(Engine()) as engine:
        monkeypatch.setattr("requests.utils.getproxies", lambda: pytest.fail("it looked for a proxy"))
        assert engine.api.ping()
