"""What `validate` leaves for later commands: the gradable tasks, and a manifest that holds no answer."""

from collections.abc import Sequence
from pathlib import Path

from probe_resume.pipeline.batch.run_folder import GRADABLE_TASKS, TASK_MANIFEST
from probe_resume.pipeline.runs.results import read_results
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.manifest import (
    Exclusion,
    Provenance,
    TaskManifest,
    read_manifest,
    write_manifest,
)
from probe_resume.pipeline.tasks.sources import public_name
from probe_resume.pipeline.tasks.write import write_task_set


def write_gradable(source: str, tasks: Sequence[LoadedTask], tiers: Path | None, out: Path) -> None:
    """A task whose validation ended in an error is in neither."""
    by_id = {result.instance_id: result for result in read_results(out) if result.outcome != "error"}
    judged = [(loaded, by_id[name]) for loaded in tasks if (name := loaded.task.instance_id) in by_id]
    write_task_set(
        [loaded for loaded, result in judged if result.outcome == "resolved"], out / GRADABLE_TASKS
    )
    manifest = TaskManifest(
        provenance=read_manifest(tiers).provenance if tiers else Provenance(task_set=public_name(source)),
        tiers={result.instance_id: result.tier for _, result in judged},
        excluded={
            result.instance_id: Exclusion.model_validate({"reason": result.reason, "evidence": result.detail})
            for _, result in judged
            if result.outcome == "excluded"
        },
    )
    write_manifest(manifest, out / TASK_MANIFEST)
