"""Runs uv where a package's build code may run: with none of the user's secrets, and none of their files.

The build keeps the network, since it needs the package index. Logins for the index reach uv through a
pipe, which is empty by the time that any build starts.
"""

import logging
import netrc
import os
import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from glob import glob
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from uv import find_uv_bin

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.environments.interpreters import Interpreter

_PASSED_ON = """
    PATH CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS SSL_CERT_FILE SSL_CERT_DIR NO_PROXY no_proxy
    UV_NATIVE_TLS UV_SYSTEM_CERTS UV_INSECURE_HOST UV_HTTP_TIMEOUT UV_HTTP_RETRIES UV_OFFLINE
    UV_INDEX_STRATEGY UV_PRERELEASE UV_EXCLUDE_NEWER UV_NO_BUILD UV_CONSTRAINT UV_BUILD_CONSTRAINT
"""
_NAME_FILES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "UV_CONSTRAINT", "UV_BUILD_CONSTRAINT")
# Not all of /usr or /etc: projects live in /usr/src, and private keys in /etc/ssl.
_SYSTEM = """
    /bin /sbin /lib* /usr/bin /usr/sbin /usr/lib* /usr/include /usr/share /usr/*-linux-*
    /usr/local/bin /usr/local/lib* /usr/local/include /usr/local/share/ca-certificates
    /etc/alternatives /etc/ld.so.* /etc/hosts /etc/resolv.conf /etc/nsswitch.conf /etc/passwd /etc/group
    /etc/os-release /etc/ssl/certs /etc/ssl/cert.pem /etc/pki/tls/certs /etc/pki/ca-trust /etc/ca-certificates
"""
_ISOLATE = (
    *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"),
    *("--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"),
)
_LOCAL_PATH = re.compile(r"(?:^|@ *|file://(?:localhost)?)(/[^\n#;@\[]*[^\s#;@\[])")
_SECONDS_TO_BUILD = 3600

log = logging.getLogger(__name__)


class UnmetRequirements(HarnessFault):
    """The packages, or the Python that they are for, cannot be had."""


def isolated_uv(
    arguments: Sequence[str | Path],
    python: Interpreter,
    cache_folder: Path,
    writable: Sequence[Path],
    requirements: Iterable[str] = (),
) -> subprocess.CompletedProcess[str]:
    """It sees the system's programs, `python`, the `writable` folders, and what `requirements` name."""
    import tomlkit  # slow to load, and needed only for a build

    # Apart from uv's own cache, which a build could otherwise read and poison.
    downloads = cache_folder.absolute() / "packages" / digest("uv")
    downloads.mkdir(parents=True, exist_ok=True)
    settings = _settings()
    with scratch_folder() as scratch:
        home = Path(scratch, "home")
        home.mkdir()
        variables = {name: os.environ[name] for name in _PASSED_ON.split() if name in os.environ}
        variables |= {"HOME": str(home), "LANG": "C.UTF-8", "UV_CACHE_DIR": str(downloads)}
        command = [find_uv_bin(), "--quiet", "--no-python-downloads", "--config-file=/dev/stdin", *arguments]
        if bubblewrap := _bubblewrap():
            mounts = [("--ro-bind-try", path, path) for path in _readable(python, settings)]
            mounts += _copies(_local_paths(requirements), Path(scratch))
            mounts += [("--bind", str(path), str(path)) for path in (home, downloads, *writable)]
            command = [*bubblewrap, *_ISOLATE, *(word for mount in mounts for word in mount), *command]
        try:
            return subprocess.run(
                command,
                input=tomlkit.dumps(settings),
                env=variables,
                cwd="/",  # so that no project which we happen to stand in has a say
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS_TO_BUILD,
            )
        except subprocess.TimeoutExpired:
            raise UnmetRequirements(
                f"building the requirements took over {_SECONDS_TO_BUILD} seconds"
            ) from None


@cache
def _bubblewrap() -> list[str] | None:
    """None on a machine that has only Docker."""
    if program := shutil.which("bwrap"):
        # Root does without a user namespace if it can, since from one it cannot bind other users' folders.
        for start in ([program], [program, "--unshare-user"]):
            trial = subprocess.run([*start, "--ro-bind", "/", "/", *_ISOLATE, "true"], capture_output=True)
            if not trial.returncode:
                return start
    log.info("bubblewrap does not work here, so packages are built outside a sandbox")
    return None


def _readable(python: Interpreter, settings: dict[str, Any]) -> Iterator[str]:
    yield from (path for pattern in _SYSTEM.split() for path in sorted(glob(pattern)))
    yield from (f"{python.prefix}/{name}" for name in ("bin", "lib", "lib64", "include", "ssl"))
    yield find_uv_bin()
    yield from (
        path for name in _NAME_FILES for path in re.split("[: ]", os.environ.get(name, "")) if path[:1] == "/"
    )
    yield from _local_paths([*(index["url"] for index in settings["index"]), *settings["find-links"]])


def _local_paths(texts: Iterable[str]) -> list[str]:
    return [unquote(found[1]) for text in texts if (found := _LOCAL_PATH.search(text))]


def _copies(paths: Iterable[str], scratch: Path) -> Iterator[tuple[str, str, str]]:
    """A build writes into its project's folder."""
    for number, path in enumerate(paths):
        if os.path.isdir(path):
            yield "--bind", shutil.copytree(path, f"{scratch}/{number}", symlinks=True), path
        else:
            yield "--ro-bind-try", path, path


def _settings() -> dict[str, Any]:
    """The user's uv.toml, with the indexes and proxies of their variables, and the logins for those."""
    variable = os.environ.get
    settings = _settings_file()
    listed = [*variable("UV_INDEX", "").split(), *variable("UV_EXTRA_INDEX_URL", "").split()]
    indexes = [_index(text) for text in (*listed, *settings.pop("extra-index-url", ()))]
    older_default = settings.pop("index-url", None)
    if default := variable("UV_DEFAULT_INDEX") or variable("UV_INDEX_URL") or older_default:
        indexes.append(_index(default) | {"default": True})
    settings["index"] = [_with_login(index) for index in (*indexes, *settings.get("index", ()))]
    links = filter(None, variable("UV_FIND_LINKS", "").split(","))
    settings["find-links"] = [*links, *settings.get("find-links", ())]
    for scheme in ("http", "https"):
        names = (f"{scheme}_proxy", "all_proxy")
        if proxy := next(filter(None, (variable(name) or variable(name.upper()) for name in names)), None):
            settings[f"{scheme}-proxy"] = proxy
            settings["no-proxy"] = re.findall(r"[^,\s]+", variable("no_proxy") or variable("NO_PROXY", ""))
    return settings


def _settings_file() -> dict[str, Any]:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "uv/uv.toml"
    chosen = os.environ.get("UV_CONFIG_FILE")
    settings: dict[str, Any] = {}
    for path in [Path(chosen)] if chosen else [Path("/etc/uv/uv.toml"), own]:
        try:
            settings |= tomllib.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise HarnessFault(f"uv's settings in {path} cannot be read: {error}") from None
    return settings


def _index(text: str) -> dict[str, Any]:
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return {"name": named[1], "url": named[2]} if named else {"url": text}


def _with_login(index: dict[str, Any]) -> dict[str, Any]:
    url, name = urlsplit(index["url"]), re.sub(r"\W", "_", index.get("name", "")).upper()
    user, password = (os.environ.get(f"UV_INDEX_{name}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not (user or password):
        with suppress(OSError, netrc.NetrcParseError):
            logins = netrc.netrc(os.environ.get("NETRC"))
            user, _, password = logins.authenticators(url.hostname or "") or ("", "", "")
    if "@" in url.netloc or not (url.hostname and (user or password)):
        return index
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    return index | {"url": url._replace(netloc=f"{login}@{url.netloc}").geturl()}
