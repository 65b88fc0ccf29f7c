"""Runs in the sandbox, on Python 3.6 or later: removes other copies of the project under repair.

A requirement may depend on a later release of the project, or vendor one, and that holds the fix.
Usage: python drop_copies.py installed|vendored [NAME]
"""

import csv
import re
import shutil
import sys
import sysconfig
from pathlib import Path

NOT_THE_PROJECT = {"test", "tests", "testing", "doc", "docs", "examples", "scripts", "tools", "setup"}
VENDOR_FOLDERS = {"_vendor", "vendor", "vendored", "_vendored", "extern", "externals", "packages"}


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def import_roots(repository: Path) -> "list[Path]":
    return [repository, repository / "src", repository / "lib"]


def importable_names(repository: Path) -> "set[str]":
    names = set()
    for folder in import_roots(repository):
        names |= {path.parent.name for path in folder.glob("*/__init__.py")}
        names |= {path.stem for path in folder.glob("*.py")}
    return names - NOT_THE_PROJECT


def declared_names(repository: Path) -> "set[str]":
    names = set()
    for file in ("pyproject.toml", "setup.cfg", "setup.py"):
        for path in repository.glob(file):
            text = path.read_text(encoding="utf-8", errors="replace")
            section = r"(?:^\[(?:project|metadata|tool\.poetry)\]\s|\bsetup\()"
            names |= set(
                re.findall(section + r"(?:(?!^\[).)*?\bname\s*=\s*[\"']?([\w.-]+)", text, re.M | re.S)[:1]
            )
    return names


def drop_installed(site: Path, distributions: "set[str]", modules: "set[str]") -> None:
    for record in site.glob("*.dist-info/RECORD"):
        name = normal(record.parent.name.partition("-")[0])
        with record.open(encoding="utf-8", newline="") as lines:
            files = [row[0] for row in csv.reader(lines) if row]
        if name in distributions or name in map(normal, modules):
            for path in (site / file for file in files):
                for victim in (path, *path.parent.glob("__pycache__/" + path.stem + ".*.pyc")):
                    if victim.is_file():
                        victim.unlink()
    for folder in sorted(site.rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()  # or it would still import, as an empty namespace package


def drop_vendored(site: Path, repository: Path, modules: "set[str]") -> None:
    """A link to the project takes each copy's place, so that pip, which vendors several, keeps working."""
    for path in list(site.rglob("*")):
        if (
            path.parent.name in VENDOR_FOLDERS
            and path.name in modules
            and path.is_dir()
            and not path.is_symlink()
        ):
            shutil.rmtree(str(path))
            own = [top / path.name for top in import_roots(repository) if (top / path.name).is_dir()]
            if own:
                path.symlink_to(own[0])


if __name__ == "__main__":
    here, packages = Path.cwd(), Path(sysconfig.get_path("purelib"))
    if sys.argv[1] == "installed":
        drop_installed(
            packages, set(map(normal, [*sys.argv[2:], *declared_names(here)])), importable_names(here)
        )
    else:
        drop_vendored(packages, here, importable_names(here))
