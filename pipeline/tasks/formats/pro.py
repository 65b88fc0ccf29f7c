"""Rows of SWE-bench Pro. Version 1 needs its run scripts, and V2 its task folders, from a checkout."""

import json
import os
import shlex
from pathlib import Path

from probe_resume.graders.answer_key import ProTests
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import ImageEnvironment, image_from
from probe_resume.pipeline.tasks.columns import Identified, Names, Statement, Word, unix_script
from probe_resume.pipeline.tasks.files import Row, by_column, read_bytes
from probe_resume.pipeline.tasks.formats.harbor import harbor_task
from probe_resume.pipeline.tasks.formats.rows import PatchRow
from probe_resume.pipeline.tasks.labels import row_labels
from probe_resume.pipeline.tasks.loaded import LoadedTask

CHECKOUT_VARIABLE = "PROBE_RESUME_PRO_CHECKOUT"
GET_CHECKOUT = (
    "Clone https://github.com/scaleapi/SWE-bench_Pro-os, then run this command in that folder "
    f"or set {CHECKOUT_VARIABLE} to it."
)
_UNSHORTENED = "instance_element-hq__element-web-ec0f940ef0e8e3b61078f145f34dc40d1938e6c5-vnan"


class _Row(PatchRow):
    base_commit: Word
    before_repo_set_cmd: Word
    selected_test_files_to_run: Names
    requirements: Statement = ""
    interface: Statement = ""
    dockerhub_tag: Word | None = None


def is_pro(columns: Row) -> bool:
    return any(columns.get(name) for name in ("before_repo_set_cmd", "dockerhub_tag")) or _is_v2(columns)


def _is_v2(columns: Row) -> bool:
    """V2 keeps version 1's columns, but its hidden tests are files in the task's folder."""
    in_folder = "/tests/test_patch.patch" in str(columns.get("before_repo_set_cmd"))
    return in_folder or "swe-bench_pro-v2" in str(columns.get("docker_image"))


def pro_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    """Scripts that cannot be found are left empty, since listing tasks does not need them."""
    instance_id = Identified.read(place, cells).instance_id
    if _is_v2(by_column(cells)):
        if task_folder := _in_checkout(folder, "v2/tasks", instance_id):
            loaded = harbor_task(task_folder)
            labels = loaded.task.labels | row_labels(cells)
            return loaded.changed(repo=by_column(cells).get("repo") or loaded.task.repo, labels=labels)
        raise InputError(
            f"{place}: a SWE-bench Pro V2 row, which cannot be graded without its Harbor task folder, "
            f"v2/tasks/{instance_id}. {GET_CHECKOUT} For version 1, use ScaleAI/SWE-bench_Pro:v1:test."
        )
    row = _Row.read(place, cells)
    scripts = _in_checkout(folder, "run_scripts", instance_id)
    image = row.image or f"jefzda/sweap-images:{row.dockerhub_tag or _tag(place, row)}"
    commit = shlex.quote(row.base_commit)
    environment = ImageEnvironment(
        image=image_from(folder, image),
        workdir="/app",
        start_script=f"git reset -q --hard {commit} && git checkout -q {commit}",
    )
    return LoadedTask(
        task=row.task(environment, _statement(row)),
        key=ProTests(
            reference_patch=row.patch,
            test_patch=row.test_patch,
            fail_to_pass=row.fail_to_pass,
            pass_to_pass=row.pass_to_pass,
            checkout_command=row.before_repo_set_cmd.rpartition("\n")[2].strip(),
            selected_tests=row.selected_test_files_to_run,
            run_script=unix_script(read_bytes(scripts / "run_script.sh")) if scripts else b"",
            parser=read_bytes(scripts / "parser.py") if scripts else b"",
        ),
    )


def _in_checkout(folder: Path, part: str, instance_id: str) -> Path | None:
    if "/" in instance_id or instance_id in (".", ".."):
        return None
    if chosen := os.environ.get(CHECKOUT_VARIABLE):
        checkouts = [Path(chosen)]
    else:
        checkouts = [folder, folder.parent, Path(), Path("SWE-bench_Pro-os")]
    return next(filter(os.path.isdir, (checkout / part / instance_id for checkout in checkouts)), None)


def _statement(row: _Row) -> str:
    sections = {"Requirements": row.requirements, "New interfaces introduced": row.interface}
    extras = (f"{title}:\n{_unquoted(text)}" for title, text in sections.items() if text)
    return "\n\n".join([_unquoted(row.problem_statement), *extras])


def _unquoted(text: str) -> str:
    """A third of the published rows hold their text JSON-encoded a second time."""
    try:
        return str(json.loads(text)) if text.startswith('"') else text
    except ValueError:
        return text


def _tag(place: str, row: _Row) -> str:
    """The public image's tag, for copies of the data set that lack the column."""
    if not row.repo:
        raise InputError(f"{place}: missing `dockerhub_tag` or `image`")
    repo, name = row.repo.lower().replace("/", "."), row.instance_id.removeprefix("instance_")
    if row.instance_id != _UNSHORTENED:
        repo, name = repo.replace("element-hq.element-web", "element-hq.element"), name.removesuffix("-vnan")
    return f"{repo}-{name}"[:128]
