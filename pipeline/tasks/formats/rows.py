"""What the formats in SWE-bench's shape have in common: their columns, and the steps of an eval script."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import AliasChoices, Field

from probe_resume.graders.answer_key import ListedTests, Unsupported
from probe_resume.pipeline.environments.spec import Environment, ImageEnvironment, image_from
from probe_resume.pipeline.tasks.columns import Bytes, Columns, Names, Statement, Word
from probe_resume.pipeline.tasks.files import Row
from probe_resume.pipeline.tasks.labels import row_labels, tier_of
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.task import Task

CONDA = ("source /opt/miniconda3/bin/activate", "conda activate testbed")
# What someone at the image's terminal gets. Aliases such as `rm -i` would wait for that someone.
IMAGE_SHELL = "if [ -r ~/.bashrc ]; then . ~/.bashrc; unalias -a; fi"
EDITABLE = "python -m pip install -e ."

_DATA_FILES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_ACTIVATES = re.compile(r"^(?:source /\S+/bin/activate(?: [\w.-]+)?|conda activate [\w.-]+)$", re.M)


@dataclass(frozen=True)
class Recipe:
    """How a harness tests a repository."""

    log_parser: str = "parse_log_pytest"
    install: str = EDITABLE
    test: str = "pytest -rA"
    before: tuple[str, ...] = ()


class PatchRow(Columns):
    instance_id: Word
    problem_statement: Statement
    patch: Bytes
    test_patch: Bytes
    fail_to_pass: Names
    pass_to_pass: Names
    repo: Word | None = None
    difficulty: Word | None = None
    tier: Word | None = None
    image: Word | None = None
    labels: dict[str, str] = {}

    @classmethod
    def read(cls, place: str, row: Row) -> Self:
        return super().read(place, row | {"labels": row_labels(row)})

    def task(self, environment: Environment, statement: str | None = None) -> Task:
        return Task(
            instance_id=self.instance_id,
            statement=statement or self.problem_statement,
            tier=tier_of(self.tier, self.difficulty),
            environment=environment,
            repo=self.repo,
            labels=self.labels,
        )


class ListedRow(PatchRow):
    """A row whose repository is at /testbed, and whose tests are read from a runner's output."""

    image: Word | None = Field(None, validation_alias=AliasChoices("image", "docker_image", "image_name"))
    base_commit: Word | None = None
    version: Word | None = None
    hints_text: str = ""
    log_parser: Word | None = None
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d{1,9}", self.version or "")[:2])

    @property
    def hidden_diff(self) -> str:
        return self.test_patch.decode(errors="replace")

    def image_in(self, namespace: str, for_two_underscores: str = "_1776_") -> str:
        """The row's own image, or else the one that its harness publishes."""
        name = self.instance_id.lower().replace("__", for_two_underscores)
        return self.image or f"{namespace}/sweb.eval.x86_64.{name}:latest"

    def test_targets(self, *, with_deleted: bool = True) -> list[str]:
        """The test patch's files, as its test command takes them."""
        sections = re.split(r"(?m)^diff --git a/", self.hidden_diff)[1:]
        kept = (each for each in sections if with_deleted or "\ndeleted file mode " not in each)
        touched = (each.partition("\n")[0].rstrip("\r").rpartition(" b/")[2] for each in kept)
        targets = [path for path in touched if not path.endswith(_DATA_FILES)]
        if self.repo == "django/django":
            return [path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in targets]
        return targets

    def script(self, setup: Sequence[str], test: str, after_patch: Sequence[str] = ()) -> str:
        """An eval script with the steps and markers of those in SWE-bench's current rows."""
        lines = self.hidden_diff.splitlines()
        existing = [line.removeprefix("--- a/").rstrip("\t") for line in lines if line.startswith("--- a/")]
        steps = [
            "#!/bin/bash",
            "set -uxo pipefail",
            *setup,
            # With no paths, git would move the whole work tree.
            *(
                [shlex.join(["git", "checkout", self.base_commit, *existing])]
                if existing and self.base_commit
                else []
            ),
            f"git apply -v - <<'EOF_114329324912'\n{self.hidden_diff}\nEOF_114329324912",
            *after_patch,
            ": '>>>>> Start Test Output'",
            test,
            ": '>>>>> End Test Output'",
        ]
        return "\n".join(steps) + "\n"

    def conda_script(self, recipe: Recipe, targets: Sequence[str], after_patch: Sequence[str] = ()) -> str:
        setup = [*CONDA, "cd /testbed", *recipe.before, recipe.install]
        return self.script(setup, f"{recipe.test} {shlex.join(targets)}".rstrip(), after_patch)

    def key(
        self, *, command: str | None = None, script: str | None = None, parser: str | None
    ) -> ListedTests:
        return ListedTests(
            reference_patch=self.patch,
            test_patch=self.test_patch,
            fail_to_pass=self.fail_to_pass,
            pass_to_pass=self.pass_to_pass,
            hints=self.hints_text,
            test_command=command,
            eval_script=None if command else script,
            log_parser=parser,
            eval_type=self.eval_type,
        )

    def excluded(self, environment: Environment, why: str) -> LoadedTask:
        return LoadedTask(task=self.task(environment), key=Unsupported(reason="invalid_task", detail=why))


def testbed(folder: Path, image: str, shell_setup: str, start_script: str = "") -> ImageEnvironment:
    return ImageEnvironment(
        image=image_from(folder, image),
        workdir="/testbed",
        shell_setup=shell_setup,
        start_script=start_script,
    )


def activation_in(script: str) -> str:
    """Agents get only this much of an eval script, since the rest of it names the hidden tests."""
    return "\n".join(dict.fromkeys(_ACTIVATES.findall(script.partition("<<")[0])))
