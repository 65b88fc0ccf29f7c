"""A manifest's tiers and labels, on results that are already stored."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.tasks.loaded import UNTIERED
from probe_resume.pipeline.tasks.manifest import read_manifest, refuse_circular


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
