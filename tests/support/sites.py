"""Download sites on loopback, and packages to put on them. Sandboxes reach them through --mirror."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path


class Site:
    """`pages` holds, by path, a body or else (status, headers, body). Any other method than GET gets 201."""

    def __init__(self, pages, tls=None):
        self.pages, self.requests = pages, []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def flags(self, *hosts):
        """Options that allow these hosts alone. Each is served from the folder of its name."""
        return {"allow_host": list(hosts), "mirror": [f"{host}={self.url}/{host}" for host in hosts]}

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        site.requests.append((self.command, self.path))
        page = site.pages.get(self.path, (404, {}, b""))
        if self.command not in ("GET", "HEAD"):
            page = (201, {}, sent)
        status, headers, body = (200, {}, page) if isinstance(page, bytes) else page
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Connection": "close"} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def python_index(folder, *names):
    """A simple index of wheels that are packed from what is installed here."""
    pages = {}
    for name in names:
        installed, packed = distribution(name), io.BytesIO()
        with zipfile.ZipFile(packed, "w") as wheel:
            for file in installed.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.writestr(str(file), Path(file.locate()).read_bytes())
        file, content = f"{name}-{installed.version}-py3-none-any.whl", packed.getvalue()
        link = f'<a href="../../files/{file}#sha256={hashlib.sha256(content).hexdigest()}">{file}</a>'
        pages[f"{folder}/simple/{name}/"] = (200, {"Content-Type": "text/html"}, link.encode())
        pages[f"{folder}/files/{file}"] = content
    return pages
