"""Pulls from a real registry on loopback."""

import base64
import json
import re
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.images import backoff, skopeo
from support.lookalike_archives import file, layer, sha256, write_layout
from support.task_rows import write_files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_engine"),
    pytest.mark.needs("skopeo", "docker-registry"),
]

LOGIN = "reader:opensesame"
LOGIN_HASH = "reader:$2b$04$8Lg8w1tbOb.eNmorvxaFHu/5ScDe18iUklxP94LENpZ0pIDUtWrmu"


@contextmanager
def serve_registry(folder, **settings):
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0"},
    }
    (folder / "config.yml").write_text(json.dumps(config | settings))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        while not (found := re.search(r"listening on ([\d.:]+)", (folder / "log").read_text())):
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.02)
        yield found[1]
    finally:
        server.kill()
        server.wait()


def push(folder, layers, target, *options):
    blobs = write_layout(folder, layers)
    command = ["skopeo", "copy", "-q", "--dest-tls-verify=false", *options]
    subprocess.run([*command, "oci:.:1", f"docker://{target}"], cwd=folder, check=True)
    return blobs


class Front(ThreadingHTTPServer):
    """Stands before the registry, to note each request and to fail some."""

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), Redirect)
        self.registry, self.requests, self.failures = registry, [], 0
        self.address = f"127.0.0.1:{self.server_port}"


class Redirect(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fails = "/manifests/" in self.path and self.server.failures > 0
        self.server.failures -= fails
        self.send_response(503 if fails else 307)
        self.send_header("Location", f"http://{self.server.registry}{self.path}")
        self.end_headers()

    def handle(self):
        if self.connection.recv(1, socket.MSG_PEEK) == b"G":  # TLS is tried first
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def registry(tmp_path_factory, shell_layer):
    """Has shop:one, in Docker's format, and shop:two, in OCI's, with their first layer in common."""
    folder = tmp_path_factory.mktemp("registry")
    with serve_registry(folder) as address:
        for name, form in (("one", "v2s2"), ("two", "oci")):
            layers = [shell_layer, layer(file("name", name.encode()))]
            shared, _ = push(folder / name, layers, f"{address}/shop:{name}", f"--format={form}")
        yield address, shared


@pytest.fixture
def front(registry):
    with Front(registry[0]) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(backoff, "wait", (taken := []).append)
    return taken


def name_in(backend, image):
    with backend.base(ImageEnvironment(image=image)) as snapshot, snapshot.fork() as sandbox:
        return sandbox.shell.run("cat /name", 60).output


def test_a_shared_layer_is_downloaded_and_stored_once(empty_backend, registry, front, tmp_path):
    for name in ("one", "two"):
        assert name_in(empty_backend, f"{front.address}/shop:{name}") == name
    assert sum(registry[1] in path for path in front.requests) == 1
    assert len(list(tmp_path.glob("cache/layers-*/*/usr/bin/bash"))) == 1


def test_a_cached_image_needs_neither_network_nor_skopeo(empty_backend, front, monkeypatch):
    one, two = (f"{front.address}/shop:{name}" for name in ("one", "two"))
    name_in(empty_backend, one)
    front.requests.clear()
    monkeypatch.setattr(skopeo.shutil, "which", lambda name: None)
    assert empty_backend.obstacle(ImageEnvironment(image=one)) is None
    assert "install skopeo" in empty_backend.obstacle(ImageEnvironment(image=two))
    assert name_in(empty_backend, one) == "one"
    assert front.requests == []


def test_a_layer_that_was_cleaned_away_is_pulled_again(empty_backend, front, shell_layer, tmp_path):
    name_in(empty_backend, f"{front.address}/shop:one")
    shutil.rmtree(*tmp_path.glob(f"cache/layers-*/{digest(sha256(shell_layer))}"))
    assert name_in(empty_backend, f"{front.address}/shop:one") == "one"


def test_workers_that_want_the_same_images_pull_each_once(empty_backend, front):
    names = ["one", "two"] * 3
    with ThreadPoolExecutor(len(names)) as pool:
        assert (
            list(pool.map(lambda name: name_in(empty_backend, f"{front.address}/shop:{name}"), names))
            == names
        )
    assert sum("/manifests/" in path for path in front.requests) == 2


def test_a_digest_wins_over_the_tag_beside_it(empty_backend, registry):
    inspect = ["skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{registry[0]}/shop:two"]
    pinned = sha256(subprocess.check_output(inspect))
    assert name_in(empty_backend, f"{registry[0]}/shop:one@{pinned}") == "two"


def test_backs_off_while_the_registry_is_busy(empty_backend, front, pauses):
    front.failures = 2
    assert name_in(empty_backend, f"{front.address}/shop:one") == "one"
    first, second = pauses
    assert first < second


def test_gives_up_on_a_registry_that_stays_busy(empty_backend, front, pauses):
    front.failures = 100
    with pytest.raises(HarnessFault, match="503"):
        name_in(empty_backend, f"{front.address}/shop:one")
    assert len(pauses) == 5


def test_a_missing_image_fails_at_once_whatever_its_name(empty_backend, registry, pauses):
    with pytest.raises(HarnessFault, match=r"timeout:1 could not be pulled.*manifest unknown"):
        name_in(empty_backend, f"{registry[0]}/pytest-timeout:1")
    assert pauses == []


def test_uses_dockers_logins(empty_backend, shell_layer, tmp_path, monkeypatch, pauses):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "passwords").write_text(LOGIN_HASH)
    with serve_registry(
        tmp_path, auth={"htpasswd": {"realm": "t", "path": f"{tmp_path}/passwords"}}
    ) as address:
        image = f"{address}/private:1"
        push(tmp_path / "image", [shell_layer, layer(file("name", b"mine"))], image, f"--dest-creds={LOGIN}")
        with pytest.raises(HarnessFault, match="docker login"):
            name_in(empty_backend, image)
        logins = {"auths": {address: {"auth": base64.b64encode(LOGIN.encode()).decode()}}}
        write_files(tmp_path, {".docker/config.json": json.dumps(logins)})
        assert name_in(empty_backend, image) == "mine"
    assert pauses == []
