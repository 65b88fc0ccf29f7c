"""Environments built from a git mirror, an sdist or a folder."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.environments.sources import source_layers
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource, GitSource, SdistSource
from probe_resume.pipeline.sandbox.prepare import prepare
from support.shop import BROKEN, MENDED, PYTEST, PYTHON, write_shop

INICONFIG = "2d91e135bf72d31a410b17c16da610a82cb55f6b0477d1a902134b24a455b8b3"


@pytest.fixture
def inside(backend):
    def run(source, command, **fields):
        environment = BuiltEnvironment(
            source=source, **{"python": PYTHON, "requirements": (PYTEST,)} | fields
        )
        with prepare(environment, backend) as prepared, prepared.initial.fork() as sandbox:
            return sandbox.shell.run(command, 120).output

    return run


@pytest.fixture
def history(tmp_path):
    """A repository whose second commit holds the fix. Returns it with the first commit."""
    repository = write_shop(tmp_path / "shop")

    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@t.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "start")
    git("tag", "v1")
    first = git("rev-parse", "HEAD")
    (repository / "shop.py").write_text(MENDED + "# canary\n")
    git("commit", "-qam", "canary")
    git("tag", "-am", "canary", "v2")
    return repository, first


def test_nothing_after_the_start_is_in_a_git_source(inside, history):
    repository, first = history
    everything = "git cat-file --batch-all-objects --batch; cat .git/config .git/*HEAD; git remote -v"
    seen = inside(GitSource(git=str(repository), commit=first), f"git tag; git rev-parse HEAD; {everything}")
    assert seen.startswith(f"v1\n{first}\n")
    assert BROKEN in seen
    assert "canary" not in seen
    assert str(repository) not in seen


@pytest.mark.slow
@pytest.mark.parametrize("url", ["../shop", "/moved/away"])
def test_a_git_source_brings_its_submodules_as_they_were(inside, history, tmp_path, url):
    """One is found by a relative address, and one only in the clone that has it checked out."""
    (shop, first), market = history, tmp_path / "market"
    script = f"""git init -q {market}; cd {market}
    git -c protocol.file.allow=always submodule -q add {shop} 'our stalls/shop'
    git -C our*/shop checkout -q {first}; git config -f .gitmodules 'submodule.our stalls/shop.url' {url}
    git add .; git -c user.name=t -c user.email=t@t.invalid commit -qm start
    [ {url} = /moved/away ] || git submodule -q deinit --all"""
    subprocess.run(["sh", "-ec", script], check=True)
    look = "git status --short; cd our*/shop; cat shop.py; git cat-file --batch-all-objects --batch"
    seen = inside(GitSource(git=str(market), commit="HEAD"), look)
    assert seen.startswith(BROKEN)
    assert "canary" not in seen


def test_an_unknown_commit_makes_the_task_invalid(inside, history):
    with pytest.raises(Ungradable, match="has no commit"):
        inside(GitSource(git=str(history[0]), commit="1" * 40), ":")


def test_a_folder_leaves_its_history_behind_and_is_cached_by_content(inside, history):
    repository, _ = history
    (repository / "shop.py").write_text(BROKEN)
    source = FolderSource(folder=repository)
    assert "canary" not in inside(source, "git cat-file --batch-all-objects --batch")
    (repository / "shop.py").write_text("edited\n")
    assert inside(source, "cat shop.py") == "edited\n"


@pytest.mark.slow
def test_an_sdist_is_the_only_copy_of_its_project(inside):
    source = SdistSource(sdist="iniconfig==2.0.0", sha256=INICONFIG)  # pytest requires a later one
    command = "find / -xdev -path '*iniconfig/__init__.py'; python -m pytest --version"
    seen = inside(source, command, env={"PYTHONPATH": "/testbed/src"})
    assert seen == "/testbed/src/iniconfig/__init__.py\npytest 8.3.5\n"


def test_an_sdist_with_another_hash_is_refused(inside):
    with pytest.raises(Ungradable, match=r"(?i)sha-?256|hash"):
        inside(SdistSource(sdist="iniconfig==2.0.0", sha256="0" * 64), ":")


@pytest.mark.slow
@pytest.mark.needs("gcc")
def test_install_runs_in_the_sandbox_and_can_compile(inside, tmp_path):
    (tmp_path / "fast.c").write_text(
        '#include <Python.h>\nstatic PyModuleDef m = {PyModuleDef_HEAD_INIT, "fast", "compiled"};\n'
        "PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&m); }\n"
    )
    (tmp_path / "setup.py").write_text(
        "from setuptools import *\nsetup(name='fast', ext_modules=[Extension('fast', ['fast.c'])])\n"
    )
    command = "cd /; python -c 'import fast; print(fast.__doc__)'"
    assert inside(FolderSource(folder=tmp_path), command, install="pip install -e .") == "compiled\n"


def test_an_entry_is_built_once_and_never_seen_half_built(tmp_path):
    builds = []

    def build(path):
        builds.append(path)
        path.mkdir()
        if len(builds) == 1:
            raise RuntimeError
        (path / "whole").touch()

    with pytest.raises(RuntimeError):
        cached(tmp_path / "entry", build)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: (cached(tmp_path / "entry", build) / "whole").exists(), range(8)))
    assert len(builds) == 2


@pytest.mark.slow
def test_tasks_of_one_repository_share_its_history_and_see_only_their_own(any_backend, history, cache):
    repository, _ = history
    script = "for n in $(seq 20); do echo note-$n >n; git add n; git commit -qm $n; git tag -am $n n$n; done"
    identity = {f"GIT_{who}_{what}": "t" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    subprocess.run(["sh", "-ec", script], cwd=repository, env=os.environ | identity, check=True)
    sources = [GitSource(git=str(repository), commit=name) for name in ("n14", "n19")]
    first, second = ([key for key, _ in source_layers(source, cache)] for source in sources)
    assert len(first) == 2 and first[0] == second[0]
    command = "git fsck --full; git status -s; git describe; git tag | wc -l; git log --oneline | wc -l; "
    command += "git cat-file --batch-all-objects --batch | grep -a ^note- | sort -V | tail -1"
    for source, number in zip(sources, (14, 19), strict=True):
        environment = BuiltEnvironment(source=source, python=PYTHON, requirements=(PYTEST,))
        with any_backend.base(environment) as state, state.fork() as sandbox:
            seen = sandbox.shell.run(command, 60).output
        assert seen == f"n{number}\n{number + 2}\n{number + 2}\nnote-{number}\n"


def test_a_repository_that_lacks_old_files_gives_a_short_history(inside, history):
    repository, _ = history
    blob = subprocess.check_output(["git", "rev-parse", "v1:shop.py"], cwd=repository, text=True).strip()
    (repository / ".git/objects" / blob[:2] / blob[2:]).unlink()
    assert inside(GitSource(git=str(repository), commit="v2"), "git log --format=%s") == "canary\n"


def test_a_history_that_cannot_be_packed_leaves_nothing_in_the_mirror(history, tmp_path):
    repository, _ = history
    identity = {f"GIT_{who}_{what}": "t" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    script = "for n in $(seq 16); do git commit -qm $n --allow-empty; done; git rev-parse v1:shop.py"
    blob = subprocess.check_output(
        ["sh", "-ec", script], cwd=repository, env=os.environ | identity, text=True
    )
    (repository / ".git/objects" / blob[:2] / blob[2:].strip()).unlink()
    assert len(source_layers(GitSource(git=str(repository), commit="HEAD"), tmp_path / "cache")) == 1
    assert not list((tmp_path / "cache").rglob("tmp_pack*"))
