"""A task set's ids, tiers, labels and exclusions. It holds no answer, so it can be published."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from probe_resume.pipeline.core.errors import ExclusionReason, InputError
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.core.text import read_text
from probe_resume.pipeline.tasks.columns import Word, explain
from probe_resume.pipeline.tasks.labels import Labels
from probe_resume.pipeline.tasks.loaded import UNTIERED


class Exclusion(Plain):
    reason: ExclusionReason
    evidence: str = ""


class SourceFile(Plain):
    """A file that tiers were made from."""

    name: str  # without its folder
    sha256: str
    models: tuple[str, ...] = ()  # whose results it holds


class Provenance(Plain):
    task_set: str = ""  # a Hub name, or a file's name without its folder
    method: Literal["rows", "results", "lists", "column", "patch_size"] = "rows"
    rule: str = ""  # in words, with the thresholds
    sources: tuple[SourceFile, ...] = ()


class TaskManifest(Plain):
    format: Literal[1, 2] = 2  # 2 added labels
    provenance: Provenance = Provenance()
    tiers: dict[str, Word] = {}  # by id; with none, tasks keep their own
    labels: dict[str, Labels] = {}  # by id
    excluded: dict[str, Exclusion] = {}


def read_manifest(path: Path) -> TaskManifest:
    try:
        return TaskManifest.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(
            f"{path}: not a task manifest as `tiers` and `validate` write it ({explain(error)})"
        ) from None


def write_manifest(manifest: TaskManifest, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, f"{manifest.model_dump_json(indent=2)}\n".encode())
    except OSError as error:
        raise InputError(f"Cannot write the manifest {path}: {error.strerror}") from None


def refuse_to_overwrite(path: Path) -> None:
    """A slip in --out must not cost the user a task set or a file of results."""
    if path.is_file() and path.stat().st_size:
        try:
            read_manifest(path)
        except InputError:
            raise InputError(f"{path} exists and is not a task manifest. Choose another --out.") from None


def relabel(manifest_file: Path, results_file: Path, results: Iterable[Result]) -> Iterator[Result]:
    """The results with a manifest's labels, and with its tiers if it has any."""
    manifest, tasks, models = read_manifest(manifest_file), set(), set()
    for result in results:
        tasks.add(task := result.instance_id)
        models.add(result.model)
        tier = manifest.tiers.get(task, UNTIERED) if manifest.tiers else result.tier
        yield result.model_copy(
            update={"tier": tier, "labels": result.labels | manifest.labels.get(task, {})}
        )
    refuse_circular(manifest, results_file, models)
    if tasks and tasks.isdisjoint(manifest.tiers | manifest.labels):
        raise InputError(
            f"{manifest_file}: none of its ids is in {results_file}. Was it made for another task set?"
        )


def refuse_circular(manifest: TaskManifest, results_file: Path, models: Collection[str]) -> None:
    """Tiers made from an agent's own results would give it 100% on easy and 0% on hard by construction."""
    content = sha256_of(results_file) if results_file.is_file() else None
    for source in manifest.provenance.sources:
        if source.sha256 == content:
            cause = f"the results in {results_file}"
        elif shared := sorted(set(source.models) & set(models)):
            cause = f"results of {shared[0]}, the model being evaluated (in {source.name})"
        else:
            continue
        raise InputError(
            f"These tiers were made from {cause}. Tiers must not depend on the agent that they measure: "
            "make them again without that file."
        )


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
