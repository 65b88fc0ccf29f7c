"""A task set's ids, tiers, labels and exclusions. It holds no answer, so it can be published."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from probe_resume.pipeline.core.errors import ExclusionReason, InputError
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.core.text import read_text
from probe_resume.pipeline.tasks.columns import explain
from probe_resume.pipeline.tasks.labels import Labels, Tier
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
    tiers: dict[str, Tier] = {}  # by id; with none, tasks keep their own
    labels: dict[str, Labels] = {}  # by id
    excluded: dict[str, Exclusion] = {}

    def tier_and_labels(self, instance_id: str, tier: str, labels: Mapping[str, str]) -> dict[str, object]:
        """The two fields of a task or a result, given its own."""
        return {
            "tier": self.tiers.get(instance_id, UNTIERED) if self.tiers else tier,
            "labels": {**labels, **self.labels.get(instance_id, {})},
        }

    def require_one_of(self, ids: Iterable[str], file: Path, source: str | Path) -> None:
        if (self.tiers.keys() | self.labels.keys()).isdisjoint(ids):
            raise InputError(f"{file}: none of its ids is in {source}. Was it made for another task set?")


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
        yield result.model_copy(update=manifest.tier_and_labels(task, result.tier, result.labels))
    refuse_circular(manifest, results_file, models)
    if tasks:
        manifest.require_one_of(tasks, manifest_file, results_file)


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
