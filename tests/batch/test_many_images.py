"""Batches whose images do not fit on the disk, from a registry with a pull limit."""

import io
import re
import signal
import subprocess
import sys
import tarfile
import time

import pytest

import probe_resume
from probe_resume.pipeline.core.cache import disk_usage
from probe_resume.pipeline.runs.results import read_results
from probe_resume.pipeline.runs.status import read_status
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.layers.host_tools import CHECK_TOOLS, Toolset
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support.limited_registry import MB, LimitedRegistry, write_tasks

pytestmark = [pytest.mark.needs("skopeo"), pytest.mark.slow]
OWN_MB = 2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root, buffer = tmp_path_factory.mktemp("root"), io.BytesIO()
    Toolset(programs="bash cat env find grep mkdir mktemp rm sleep xargs", data="").copy_to(root)
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.add(root, ".")
    return buffer.getvalue()


@pytest.fixture
def registry(base):
    with LimitedRegistry(base, OWN_MB * MB) as registry:
        yield registry


def tasks_in(registry, folder, number):
    return write_tasks(folder / "tasks", {f"t{n:02}": registry.image(f"t{n:02}") for n in range(number)})


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """One cache for these tests, since a backend's own tools take a while to copy."""
    settings = SandboxSettings(backend="local", cache=tmp_path_factory.mktemp("cache"))
    with open_backend(settings) as backend:
        yield settings.cache, backend


@pytest.fixture
def own_cache(opened):
    opened[1].images.shrink(0)
    return opened[0]


def layers_size(cache):
    """But for the backend's own tools."""
    return disk_usage(x for x in cache.glob(f"layers-*/{'[0-9a-f]' * 20}") if x.name != CHECK_TOOLS.key)


def test_runs_to_the_end_within_the_cap_and_the_limit(
    registry, base, own_cache, tmp_path, out, caplog, number=8
):
    sizes = []
    cap = len(base) + (max(3, number // 5 - 5) * OWN_MB + 1) * MB

    def renew():
        if len(registry.refused) % 3 == 0:  # more refusals than there are workers, so some follow a pause
            registry.allowance = number * 3 // 8

    registry.allowance, registry.on_refusal = number * 5 // 8, renew
    registry.on_pull = lambda: sizes.append(layers_size(own_cache))
    options = {"cache": own_cache, "backend": "local", "workers": 2, "max_image_gb": cap / 2**30}
    batch = probe_resume.grade(tasks_in(registry, tmp_path, number), "gold", out, no_validate=True, **options)

    assert +batch.outcomes == {"resolved": number}, [each.detail for each in read_results(out)]
    assert len(registry.pulled) == len(set(registry.pulled)) == number
    assert registry.downloads.count(registry.base_digest()) == 1
    assert re.search(r"pull limit of 127.* is reached. Its pulls resume at \d\d:\d\d:\d\d", caplog.text)
    assert len(base) < layers_size(own_cache) <= cap
    assert max(sizes) <= cap + (OWN_MB + 0.1) * MB  # a layer's size is known once it is unpacked


def test_ready_tasks_go_on_during_a_pause_that_status_shows(registry, base, own_cache, tmp_path, out):
    registry.allowance, registry.retry_after = 0, "3600"
    with LimitedRegistry(base, 1) as other:
        images = {"a": registry.image("a"), "b": registry.image("b"), "c": other.image("c")}
        command = ["grade", write_tasks(tmp_path / "tasks", images), "--predictions=gold", "--no-validate"]
        command += ["--out", out, "--cache", own_cache, "--backend=local", "--workers=1"]
        with subprocess.Popen(
            [sys.executable, "-m", "probe_resume", *command], stderr=subprocess.PIPE
        ) as run:
            try:
                deadline, phases = time.monotonic() + 120, ""
                while "waiting until" not in phases:
                    assert run.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.1)
                    if (out / "status.json").exists() and any((status := read_status(out)).outcomes.values()):
                        phases = " ".join(each.phase for each in status.running)
            finally:
                run.send_signal(signal.SIGINT)
                said = run.communicate()[1].decode()
    assert run.returncode == 130, said
    assert re.fullmatch(rf"waiting until [\d:]{{8}} for the pull limit of {registry.address}", phases)
    assert [(each.instance_id, each.outcome) for each in read_results(out)] == [("c", "resolved")]
    assert len(registry.refused) == 1


def test_prepare_stops_at_the_cap_then_a_plan_and_clean_know_what_is_left(
    registry, base, own_cache, tmp_path, cli
):
    tasks = tasks_in(registry, tmp_path, 6)
    options = ("--cache", own_cache, "--backend=local", f"--max-image-gb={(len(base) + 5 * MB) / 2**30}")
    done = cli("prepare", tasks, "--workers=1", *options)
    assert (done.returncode, "do not fit" in done.stderr) == (1, True), done.stderr
    assert len(registry.pulled) < 6

    registry.requests.clear()
    plan = cli("validate", tasks, "--out", tmp_path / "out", "--dry-run", *options).stdout
    assert f"6 images on the local backend: 2 cached, 4 to pull from {registry.address}." in plan
    assert re.search(r"Disk: about 8\.\d MB \(estimated from 2 cached images\)", plan)
    assert (registry.requests, (tmp_path / "out").exists()) == ([], False)

    before, last = layers_size(own_cache), registry.pulled[-1]
    assert registry.image(last) in cli("clean", "--cache", own_cache, "--image", f"*/{last}:*").stdout
    assert before - layers_size(own_cache) == pytest.approx(OWN_MB * MB, rel=0.1)
