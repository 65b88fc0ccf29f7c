"""A registry on loopback with a pull limit, and Harbor tasks that each have an image of their own in it."""

import gzip
import json
import random
import socket
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.lookalike_archives import ARCHITECTURE, file, folder, layer, sha256
from support.task_rows import write_files

MB = 2**20
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_VERIFIER = "#!/bin/bash\n[[ -s /name && -e /app/done ]]\necho $((!$?)) >/logs/verifier/reward.txt\n"


class LimitedRegistry(ThreadingHTTPServer):
    """Makes up an image for any name: `base`, and `own_bytes` of its own. As on Docker Hub, a pull is the GET
    of a manifest. With no `allowance` left it answers 429, and `on_refusal` may then give it more."""

    def __init__(self, base, own_bytes=MB):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.allowance, self.retry_after = 10**6, "1"
        self.requests, self.pulled, self.refused, self.downloads = [], [], [], []
        self.on_refusal = self.on_pull = lambda: None
        self.blobs, self.lock = {}, threading.Lock()
        self._base, self._own_bytes = base, own_bytes
        self._packed = cache(lambda tar: self._blob("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0)))

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def image(self, name):
        return f"{self.address}/{name}:1"

    def base_digest(self):
        return self._packed(self._base)["digest"]

    def manifest(self, name):
        padding = file("padding", random.Random(name).randbytes(self._own_bytes))
        layers = [
            self._base,
            layer(file("name", name.encode()), padding, folder("app"), folder("tmp", 0o1777)),
        ]
        rootfs = {"type": "layers", "diff_ids": list(map(sha256, layers))}
        config = {
            "architecture": ARCHITECTURE,
            "os": "linux",
            "config": {"WorkingDir": "/app"},
            "rootfs": rootfs,
        }
        config["history"] = [
            {"created": "2020-01-01T00:00:00Z", "created_by": each} for each in ("base", name)
        ]
        described = {"config": self._blob("config.v1+json", json.dumps(config).encode())}
        return json.dumps(
            {"schemaVersion": 2, "layers": list(map(self._packed, layers))} | described
        ).encode()

    def _blob(self, kind, data):
        self.blobs[sha256(data)] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": sha256(data), "size": len(data)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, status, body = self.server, 200, b"{}"
        name, kind, reference = ["", "", *self.path.removeprefix("/v2/").rsplit("/", 2)][-3:]
        with registry.lock:
            registry.requests.append(self.path)
            if kind == "blobs":
                registry.downloads.append(reference)
                body = registry.blobs[reference]
            elif kind == "manifests" and self.command == "HEAD":
                body = registry.manifest(name)
            elif kind == "manifests" and registry.allowance:
                registry.allowance -= 1
                registry.pulled.append(name)
                registry.on_pull()
                body = registry.manifest(name)
            elif kind == "manifests":
                status, body = 429, b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "pull rate limit"}]}'
                registry.refused.append(name)
                registry.on_refusal()
        self.send_response(status)
        self.send_header("Content-Type", _MANIFEST if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", sha256(body))
        if status == 429 and registry.retry_after:
            self.send_header("Retry-After", registry.retry_after)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def handle(self):
        with suppress(ConnectionError):
            if self.connection.recv(1, socket.MSG_PEEK) in (b"G", b"H"):  # TLS is tried first
                super().handle()

    def log_message(self, *_):
        pass


def write_tasks(parent, images):
    """`images` are by the tasks' ids."""
    for name, image in images.items():
        task = {
            "task.toml": f'version = "1.0"\n[environment]\ndocker_image = "{image}"\n',
            "instruction.md": "Leave a file named done.\n",
            "solution/solve.sh": "#!/bin/bash\necho >/app/done\n",
            "tests/test.sh": _VERIFIER,
        }
        write_files(parent / name, task)
    return parent
