"""Prints the bash with which an offline reinstall of the project keeps its version.

It runs in a fork of the start, in the task's own Python, which may be as old as 3.6.
"""

import email
import glob
import json
import os
import subprocess
import sys
from shlex import quote


def is_the_projects(record: str) -> bool:
    if record.endswith(".egg-info"):
        return os.path.abspath(record).startswith(os.getcwd() + "/") and "-packages/" not in record
    origin = f"{record}/direct_url.json"
    return os.path.exists(origin) and json.loads(read(origin))["url"].rstrip("/") == f"file://{os.getcwd()}"


def read(path: str) -> str:
    with open(path, errors="ignore") as file:
        return file.read()


def installed_version() -> "str | None":
    for kind, name in (("dist", "METADATA"), ("egg", "PKG-INFO")):
        for folder in sys.path:
            for record in filter(is_the_projects, glob.glob(os.path.join(folder, f"*.{kind}-info"))):
                return email.message_from_string(read(f"{record}/{name}"))["Version"]
    return None


def main() -> None:
    version = installed_version()
    if not version:
        return
    print(f"export SETUPTOOLS_SCM_PRETEND_VERSION={quote(version)}")
    # Setuptools takes a version from the user's settings only if the project gives it none.
    settings = quote(f"# for the reinstall\n[metadata]\nversion = {version}")
    print(f"[ -e ~/.pydistutils.cfg ] || echo {settings} >~/.pydistutils.cfg")
    # The missing tool may also have written the version to an ignored file, which `git clean` removes.
    for path in subprocess.getoutput("git ls-files -oi --exclude-standard '*version*.py'").splitlines():
        if os.path.isfile(path) and "-packages/" not in path and version in read(path):
            print(f"[ -e {quote(path)} ] || printf %s {quote(read(path))} >{quote(path)}")


if __name__ == "__main__":
    main()
