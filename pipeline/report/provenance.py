"""What a run's manifest adds to its results. Results alone are enough for a report."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.report.figures import count
from probe_resume.pipeline.report.trials import Trial
from probe_resume.pipeline.runs.results import results_file

if TYPE_CHECKING:
    from probe_resume.pipeline.runs.manifest import RunManifest


def manifest_of(path: Path) -> "RunManifest | None":
    """None for results that lie in no run folder, or beside another program's manifest.json."""
    file = results_file(path)
    if file != results_file(file.parent) or not file.with_name("manifest.json").is_file():
        return None
    from probe_resume.pipeline.runs.manifest import read_run_manifest

    try:
        return read_run_manifest(file.parent)
    except InputError:
        return None


def differences(one: "RunManifest | None", other: "RunManifest | None") -> list[str]:
    """In the settings and in the content of shared tasks, as far as is known."""
    return one.differences(other, sorted(one.tasks.keys() & other.tasks.keys())) if one and other else []


def unfinished(path: Path, manifest: "RunManifest | None", trials: Iterable[Trial]) -> list[str]:
    if not manifest or not (waiting := manifest.tasks.keys() - {trial.task for trial in trials}):
        return []
    missing = f"{len(waiting):,} of {count(len(manifest.tasks), 'task')}"
    return [f"{path} is unfinished, with no result for {missing}. Those that end first are no fair sample."]
