"""Rows with SWE-bench's columns."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from probe_resume.graders.answer_key import ListedTests
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import Environment, ImageEnvironment, image_from
from probe_resume.pipeline.tasks import older_rows
from probe_resume.pipeline.tasks.columns import (
    Bytes,
    Columns,
    Names,
    Statement,
    Structured,
    Word,
    unix_script,
)
from probe_resume.pipeline.tasks.difficulty import tier_of
from probe_resume.pipeline.tasks.environment_column import EnvironmentColumn
from probe_resume.pipeline.tasks.files import Row
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.task import Task

_ACTIVATES = re.compile(r"^(?:source /\S+/bin/activate(?: [\w.-]+)?|conda activate [\w.-]+)$", re.M)


class PatchRow(Columns):
    """What SWE-bench and SWE-bench Pro have in common."""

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


class _Row(PatchRow):
    base_commit: Word | None = None
    version: Word | None = None
    hints_text: str = ""
    environment: Annotated[EnvironmentColumn | None, Structured] = None
    test_command: Word | None = None
    eval_script: str | None = None
    log_parser: Word | None = None
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"

    def completed(self, place: str) -> Self:
        """This image row, with whatever an older copy of the data set lacks."""
        if self.image and (self.test_command or self.eval_script):
            return self
        recipe = older_rows.recipe_for(self.repo or "", self.version or "")
        if recipe is None:
            lacks = "`eval_script` or `test_command`" if self.image else "`environment` or `image`"
            raise InputError(
                f"{place}: missing {lacks}. Older SWE-bench rows work for its Python repositories only; "
                "for the others, use a current copy, such as SWE-bench/SWE-bench_Multilingual."
            )
        if not (self.base_commit and self.version):
            raise InputError(f"{place}: missing `{'version' if self.base_commit else 'base_commit'}`")
        test_patch = self.test_patch.decode(errors="replace")
        script = older_rows.eval_script(recipe, self.instance_id, self.base_commit, test_patch)
        return self.model_copy(
            update={
                "image": self.image or older_rows.public_image(self.instance_id),
                "eval_script": self.eval_script or script,
                "log_parser": self.log_parser or recipe.log_parser,
            }
        )


def swebench_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    row = _Row.read(place, cells)
    environment: Environment
    command: str | None
    if row.environment:
        environment = row.environment.built(place, folder, row.base_commit)
        command, script = row.environment.test_command, ""
    else:
        row = row.completed(place)
        command, script = row.test_command, unix_script((row.eval_script or "").encode()).decode()
        # Only the activation is taken from the script: the rest of it names the hidden tests.
        activation = dict.fromkeys(_ACTIVATES.findall(script.partition("<<")[0]))
        image = image_from(folder, row.image or "")
        environment = ImageEnvironment(image=image, workdir="/testbed", shell_setup="\n".join(activation))
    return LoadedTask(
        task=Task(
            instance_id=row.instance_id,
            statement=row.problem_statement,
            tier=tier_of(row.tier, row.difficulty),
            environment=environment,
        ),
        key=ListedTests(
            reference_patch=row.patch,
            test_patch=row.test_patch,
            fail_to_pass=row.fail_to_pass,
            pass_to_pass=row.pass_to_pass,
            hints=row.hints_text,
            test_command=command,
            eval_script=None if command else script,
            log_parser=row.log_parser,
            eval_type=row.eval_type,
        ),
    )
