"""The whole `prepare` process on an image with real conda, beside `tar x` and `docker load`.

The image is built once, from $PROBE_RESUME_TEST_BASE_IMAGE and conda-forge, and kept in the cache folder.
It needs root, to mount a file system for each measurement.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from measuring import COMMAND, at_most, process
from probe_resume.pipeline.core.cache import cached, default_cache, remove
from probe_resume.pipeline.core.plain import digest

ROUNDS = 5
DISK_BYTES = 8 * 2**30
ENGINE = Path(__file__).parents[1] / "docker-engine"
TAG = "probe-resume-benchmark:conda"
# As in SWE-bench's images, conda itself is one layer, and the task's environment the next.
ENVIRONMENTS = {
    "opt/miniconda3": ["python=3.11", "conda"],
    "opt/miniconda3/envs/testbed": ["python=3.11", "django", "jedi", "sympy", "pytest"],
}
START = "def total(prices):\n    return sum(prices[1:])\n"
FIX = """--- a/shop.py
+++ b/shop.py
@@ -1,2 +1,2 @@
 def total(prices):
-    return sum(prices[1:])
+    return sum(price for price in prices)
"""
TEST = """--- /dev/null
+++ b/test_shop.py
@@ -0,0 +1,3 @@
+from shop import total
+def test_total():
+    assert total([1, 2]) == 3
"""


def output(*argv: object) -> str:
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{argv} failed: {done.stderr[-2000:]}")
    return done.stdout.strip()


def write_layers(base_image: str, folder: Path) -> list[Path]:
    layers = [folder / "0.tar"]
    container = output("docker", "create", base_image)
    output("docker", "export", "--output", layers[0], container)
    output("docker", "rm", container)
    root = folder / "root"

    def add_layer(path: str) -> None:
        layers.append(folder / f"{len(layers)}.tar")
        output("tar", "-cf", layers[-1], "--format=posix", "--pax-option=delete=?time", "-C", root, path)
        remove(root)

    for path, packages in ENVIRONMENTS.items():
        places = (
            "--root-prefix",
            folder / "packages",
            "--prefix",
            root / path,
            "--relocate-prefix",
            f"/{path}",
        )
        output(
            "micromamba", "create", "--yes", *places, "--override-channels", "-c", "conda-forge", *packages
        )
        add_layer(path)
    (root / "testbed").mkdir(parents=True)
    (root / "testbed/shop.py").write_text(START)
    git = ("git", "-C", root / "testbed", "-c", "user.name=benchmark", "-c", "user.email=")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        output(*git, *arguments)
    add_layer("testbed")
    return layers


def build(base_image: str, built: Path) -> None:
    """Writes the layers, and image.tar as `docker save` would."""
    if not shutil.which("micromamba"):
        sys.exit("Building the image needs micromamba. Install it, and put it on PATH.")
    built.mkdir()
    layers, digests = write_layers(base_image, built), []
    remove(built / "packages")
    for layer in layers:
        with layer.open("rb") as file:
            digests.append(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")
    config = {
        "architecture": output("docker", "inspect", "--format={{.Architecture}}", base_image),
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": digests},
    }
    manifest = [{"Config": "config.json", "RepoTags": [TAG], "Layers": [layer.name for layer in layers]}]
    (built / "config.json").write_text(json.dumps(config))
    (built / "manifest.json").write_text(json.dumps(manifest))
    output("tar", "-cf", built / "image.tar", "-C", built, *sorted(os.listdir(built)))


def write_task(archive: Path, path: Path) -> None:
    row = {
        "instance_id": "shop-1",
        "problem_statement": "The total leaves out the first price.",
        "image": f"docker-archive:{archive}",
        "test_command": "python -m pytest -rA test_shop.py",
        "patch": FIX,
        "test_patch": TEST,
        "FAIL_TO_PASS": ["test_shop.py::test_total"],
        "PASS_TO_PASS": [],
    }
    path.write_text(json.dumps(row) + "\n")


@contextmanager
def empty_disk(backing: Path) -> Iterator[Path]:
    """A new ext4 file system for each measurement.

    On a used one, making files is slow soon after others were deleted, and deleting these can take minutes.
    """
    with tempfile.NamedTemporaryFile(dir=backing) as disk, tempfile.TemporaryDirectory() as folder:
        disk.truncate(DISK_BYTES)
        output("mkfs.ext4", "-q", disk.name)
        output("mount", "-o", "loop,noinit_itable", disk.name, folder)
        try:
            yield Path(folder)
        finally:
            output("umount", "--lazy", folder)


def prepared(tasks: Path, cache: Path) -> float:
    return process(*COMMAND, "prepare", tasks, "--backend=local", "--cache", cache).seconds


def loaded(archive: Path, folder: Path) -> float:
    output(ENGINE, "start-empty", folder)
    try:
        return process("docker", "--host", f"unix://{folder}/docker.sock", "load", "--input", archive).seconds
    finally:
        output(ENGINE, "stop", folder)


def describe(archive: Path, layers: list[Path]) -> str:
    files = sum(
        not name.endswith("/") for layer in layers for name in output("tar", "-tf", layer).splitlines()
    )
    return f"{archive.stat().st_size / 1e6:.0f} MB and {files:,} files, in {len(layers)} layers"


def main() -> None:
    if not (base_image := os.environ.get("PROBE_RESUME_TEST_BASE_IMAGE")):
        sys.exit("This needs an engine and a base image. Run it through scripts/benchmark.")
    name = digest(base_image, ENVIRONMENTS, START)
    built = cached(default_cache() / "benchmarks" / name, lambda folder: build(base_image, folder))
    archive, layers = built / "image.tar", sorted(built.glob("?.tar"))
    print(f"     {describe(archive, layers)}", flush=True)
    for path in (archive, *layers):  # so that none is measured reading the disk
        process("cat", path)

    rounds = []
    with tempfile.TemporaryDirectory() as scratch:
        tasks, searches = Path(scratch, "tasks.jsonl"), Path(scratch, "searches")
        write_task(archive, tasks)
        with empty_disk(built.parent) as cache:
            with_search = prepared(tasks, cache)
            shutil.copytree(cache / "searches", searches)
        for _ in range(ROUNDS):
            with empty_disk(built.parent) as cache:
                shutil.copytree(searches, cache / "searches")  # the search's result, and nothing else
                ours = prepared(tasks, cache)
                assert not (cache / "indexes").exists()
            with empty_disk(built.parent) as folder:
                tar = sum(process("tar", "-xf", layer, "-C", folder).seconds for layer in layers)
            rounds.append((ours, tar))
    with empty_disk(built.parent) as folder:
        docker = loaded(archive, folder)
    ours, tar = map(median, zip(*rounds, strict=True))
    at_most("prepare without the search, beside tar x", ours, tar, 2)
    at_most("prepare without the search, beside docker load", ours, docker, 1)
    print(f"     the search for answers takes {with_search - ours:.3g} s more, on layers that are new")


main()
