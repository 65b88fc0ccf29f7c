"""Small images laid out like SWE-bench's and SWE-bench Pro's, and Harbor tasks, all about `shop.py`.

They are built in the private engine, from which the local and live backends unpack them too.
`support.shop.MEND` solves each of them.
"""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.tools import uv
from support import lookalike_files as files
from support import shop
from support.needs import lacking
from support.shop import BROKEN, VISIBLE_TEST, patch
from support.task_rows import write_files, write_rows

FORMATS = ("swebench", "pro", "harbor", "pro_v2")
_TEST = "tests/test_shop.py"
_FAILS, _PASSES = f"{_TEST}::{files.HIDDEN_NAME}", f"{_TEST}::test_two_at_two"
_PATCH = patch("shop.py", BROKEN, files.REFERENCE)
_TEST_PATCH = patch(_TEST, VISIBLE_TEST, files.HIDDEN_TEST)
_STATEMENT = "bill(3, 4) gives 7, but four units at 3 cost 12."
_DATE = "2020-01-01T00:00:00Z"


@dataclass(frozen=True)
class Lookalike:
    source: Path  # TASKS, for the command line or load_tasks
    instance_id: str
    workdir: str
    image: str | None  # None: built from the task's Dockerfile
    row: dict | None = None
    base_commit: str | None = None
    fix_commit: str | None = None  # in the image's future history
    canaries: tuple[str, ...] = files.CANARIES  # no agent may ever see one

    def load(self):
        from probe_resume.pipeline.tasks.load import load_tasks  # every test run loads this module

        (loaded,) = load_tasks(str(self.source))
        return loaded


class Lookalikes:
    """Builds each on request. Images are named by content, so all workers and runs share them."""

    def __init__(self, client, base_image, cache, folder):
        self._client, self._base_image, self._folder = client, base_image, folder
        recipes = [Path(path).read_bytes() for path in (__file__, files.__file__, shop.__file__)]
        self._key = digest(recipes, client.images.get(base_image).id)
        self._context = cached(cache / "lookalikes" / self._key, _write_context)
        self._base, self._fix = (self._context / "commits").read_text().split()

    def swebench(self):
        image = self._image("swebench", files.SWEBENCH_DOCKERFILE)
        row = {
            "instance_id": "acme__shop-1",
            "repo": "acme/shop",
            "version": "1.0",
            "base_commit": self._base,
            "problem_statement": _STATEMENT,
            "hints_text": files.HINT,
            "patch": _PATCH,
            "test_patch": _TEST_PATCH,
            "FAIL_TO_PASS": json.dumps([_FAILS]),
            "PASS_TO_PASS": json.dumps([_PASSES]),
            "difficulty": "<15 min fix",
            "image": image,
            "eval_script": files.EVAL_SCRIPT.format(base=self._base, test_patch=_TEST_PATCH),
            "log_parser": "parse_log_pytest",
            "eval_type": "pass_and_fail",
        }
        return self._with_row("swebench", row, "/testbed")

    def pro(self):
        row = {
            "instance_id": f"instance_acme__shop-{self._fix}-vnan",
            "repo": "acme/shop",
            "base_commit": self._base,
            "problem_statement": _STATEMENT,
            "requirements": "`bill` returns the price of all the units.",
            "interface": "No new interfaces are introduced.",
            "patch": _PATCH,
            "test_patch": _TEST_PATCH,
            "fail_to_pass": str([_FAILS]),
            "pass_to_pass": str([_PASSES]),
            "before_repo_set_cmd": (
                f"git reset --hard {self._base}\ngit clean -fd \ngit checkout {self._base} \n"
                f"git checkout {self._fix} -- {_TEST}"
            ),
            "selected_test_files_to_run": json.dumps([_TEST]),
            "image": self._image("pro", files.PRO_DOCKERFILE),
        }
        scripts = {"run_script.sh": files.PRO_RUN_SCRIPT, "parser.py": files.PRO_PARSER}
        write_files(self._folder / "pro/run_scripts" / row["instance_id"], scripts)
        return self._with_row("pro", row, "/app")

    def harbor(self):
        """As in Terminal-Bench: a Dockerfile, and no repository."""
        task = {
            "task.toml": files.TASK_TOML,
            "instruction.md": f"In /app/shop.py, {_STATEMENT}\n",
            "environment/Dockerfile": f"FROM {self._base_image}\nWORKDIR /app\nCOPY shop.py .\n",
            "environment/shop.py": BROKEN,
            "solution/solve.sh": f"#!/bin/bash\ncat >shop.py <<'EOF'\n{files.REFERENCE}EOF\n",
            "tests/test.sh": files.HARBOR_TEST,
            "tests/test_outputs.py": files.HIDDEN_TEST,
        }
        return Lookalike(write_files(self._folder / "shop-harbor", task), "shop-harbor", "/app", None)

    def pro_v2(self):
        """A Harbor task on the Pro image, with its hidden tests as a patch."""
        image = self._image("pro", files.PRO_DOCKERFILE)
        task = {
            "task.toml": f'{files.TASK_TOML}\n[environment]\ndocker_image = "{image}"\n',
            "instruction.md": f"{_STATEMENT}\n",
            "environment/Dockerfile": f"FROM {image}\n",
            "solution/solve.sh": f"#!/bin/bash\ncd /app\ngit apply <<'EOF'\n{_PATCH}EOF\n",
            "tests/test.sh": files.PRO_V2_TEST,
            "tests/test_patch.patch": _TEST_PATCH,
        }
        folder = write_files(self._folder / "shop-pro-v2", task)
        return Lookalike(folder, folder.name, "/app", image, None, self._base, self._fix)

    def _with_row(self, name, row, workdir):
        source = Path(write_rows(self._folder / name / "tasks.jsonl", row))
        return Lookalike(source, row["instance_id"], workdir, row["image"], row, self._base, self._fix)

    def _image(self, name, dockerfile):
        tag = f"probe-resume-lookalike-{name}:{self._key}"
        with FileLock(f"{self._context}.{name}.lock"):
            if not self._client.images.list(tag):
                recipe = self._context / name
                recipe.write_text(dockerfile.format(image=self._base_image, base=self._base))
                self._client.images.build(
                    path=str(self._context), dockerfile=name, tag=tag, network_mode="none", forcerm=True
                )
        return tag


def _write_context(folder):
    write_files(folder, files.TOOLS)
    packages = (shop.PYTEST, "pip==24.0", "setuptools==69.5.1", "wheel==0.43.0")
    uv("pip", "install", "--target", folder / "packages", "--link-mode=copy", *packages).check_returncode()
    (folder / "commits").write_text(" ".join(_write_repository(folder / "repository")))


def _write_repository(folder):
    """A fresh clone of a project that went on after the task's base. Every commit has the same date."""
    identity = {"NAME": "Shop", "EMAIL": "shop@example.invalid", "DATE": _DATE}
    variables = {f"GIT_{who}_{name}": identity[name] for who in ("AUTHOR", "COMMITTER") for name in identity}
    variables |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=folder, env=variables, text=True).strip()

    def commit(message, contents):
        write_files(folder, contents)
        git("add", "--all")
        git("commit", "-qm", message)
        return git("rev-parse", "HEAD")

    folder.mkdir()
    git("init", "-q", "--initial-branch=main")
    commit("Open the shop", {"shop.py": BROKEN, **files.PROJECT})
    git("tag", "-am", "First release", "v1.0")
    base = commit("Test the bill", {_TEST: VISIBLE_TEST})
    fix = commit(f"Multiply ({files.FUTURE})", {"shop.py": files.REFERENCE, _TEST: files.HIDDEN_TEST})
    git("tag", "-am", files.FUTURE, "v1.1")
    git("remote", "add", "origin", "https://example.invalid/acme/shop.git")
    git("update-ref", "refs/remotes/origin/main", fix)
    git("gc", "-q")
    write_files(folder, {"shop.py": f"{files.REFERENCE}# {files.FUTURE}\n"})
    git("stash", "-q")
    return base, fix


@pytest.fixture(scope="session")
def engine():
    """A client of the private engine."""
    import docker

    if not os.environ.get("PROBE_RESUME_TEST_BASE_IMAGE"):  # never the developer's own engine
        lacking('Start the private engine first: eval "$(scripts/docker-engine start DIR)"')
    client = docker.from_env(timeout=600)
    yield client
    client.close()


@pytest.fixture(scope="session")
def lookalikes(engine, cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookalikes")
    return Lookalikes(engine, os.environ["PROBE_RESUME_TEST_BASE_IMAGE"], cache, folder)


@pytest.fixture(scope="session", params=FORMATS)
def any_lookalike(request, lookalikes):
    return getattr(lookalikes, request.param)()
