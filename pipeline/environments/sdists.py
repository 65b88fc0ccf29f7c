"""Downloads and unpacks a source distribution, checked by its hash."""

import os
import shutil
import tempfile
from pathlib import Path

from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.environments.spec import SdistSource


def unpack_sdist(source: SdistSource, cache: Path, target: Path) -> None:
    folder = cached(cache / "sdists" / source.sha256.lower(), lambda folder: _download(source, folder))
    (archive,) = folder.iterdir()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        if archive.suffix == ".zip":
            shutil.unpack_archive(archive, scratch)
        else:
            shutil.unpack_archive(archive, scratch, filter="data")
        tops = list(Path(scratch).iterdir())
        if len(tops) != 1 or not tops[0].is_dir():
            raise Ungradable("invalid_task", f"{archive.name} does not hold exactly one folder")
        tops[0].rename(target)


def _download(source: SdistSource, folder: Path) -> None:
    import pypi_simple
    from packaging.utils import canonicalize_version

    name, _, version = source.sdist.partition("==")
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("PIP_INDEX_URL")
    try:
        with pypi_simple.PyPISimple(index or pypi_simple.PYPI_SIMPLE_ENDPOINT) as client:
            for package in client.get_project_page(name, timeout=180).packages:
                same = canonicalize_version(package.version or "") == canonicalize_version(version)
                listed = package.digests.get("sha256", source.sha256).lower()
                if package.package_type == "sdist" and same and listed == source.sha256.lower():
                    package.digests = {"sha256": listed}  # verify against the row, listed or not
                    client.download_package(package, folder / Path(package.filename).name, timeout=180)
                    return
    except (pypi_simple.NoSuchProjectError, pypi_simple.DigestMismatchError) as error:
        raise Ungradable("invalid_task", f"{source.sdist}: {error}") from error
    except OSError as error:
        raise HarnessFault(f"{source.sdist} could not be downloaded: {error}") from error
    raise Ungradable("invalid_task", f"the index has no sdist of {source.sdist} with sha256 {source.sha256}")
