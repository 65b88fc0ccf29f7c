"""Several runs as one report: parts of one arm are joined, copies count once, and all else stays apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.report.figures import count
from probe_resume.pipeline.report.provenance import differences, manifest_of, unfinished
from probe_resume.pipeline.report.summary import Report, kind_of, report_of, split_arms
from probe_resume.pipeline.report.trials import Trial, trial_of
from probe_resume.pipeline.runs.results import read_results, results_file

if TYPE_CHECKING:
    from probe_resume.pipeline.runs.manifest import RunManifest


@dataclass
class _Arm:
    sources: list[str]
    manifests: "list[RunManifest | None]"
    kinds: set[str]
    trials: dict[tuple[str, int], Trial]
    copies: int = 0

    def absorb(self, other: "_Arm") -> bool:
        shared = self.trials.keys() & other.trials.keys()
        if (
            any(differences(mine, theirs) for mine in self.manifests for theirs in other.manifests)
            or len(self.kinds | other.kinds) > 1
            or any(
                self.trials[key]._replace(run=None) != other.trials[key]._replace(run=None) for key in shared
            )
        ):
            return False
        self.sources += other.sources
        self.manifests += other.manifests
        self.kinds |= other.kinds
        self.copies += len(shared)
        for key, trial in other.trials.items():
            self.trials.setdefault(key, trial)
        return True


def report_on(paths: Sequence[Path], tiers: Path | None = None) -> Report:
    """The report on run folders or results files, with tiers from a manifest if one is given."""
    by_model: dict[str, list[_Arm]] = {}
    notes = []
    for path in sorted({results_file(path).resolve(): path for path in paths}.values()):
        found, manifest = read_trials(path, tiers), manifest_of(path)
        notes += unfinished(path, manifest, found)
        for model, trials in split_arms(found).items():
            kinds = {kind_of(trial) for trial in trials if trial.scored}
            new = _Arm([str(path)], [manifest], kinds, {(t.task, t.number): t for t in trials})
            known = by_model.setdefault(model, [])
            if not any(arm.absorb(new) for arm in known):
                known.append(new)

    arms = {}
    for model, known in sorted(by_model.items()):
        if len(known) > 1:
            notes.append(
                f"Runs of {model} are shown apart: their settings, tasks or results for one trial differ. "
                "`compare` says how."
            )
        for arm in known:
            name = model if len(known) == 1 else f"{model} ({arm.sources[0]})"
            arms[name] = list(arm.trials.values())
            if len(arm.sources) > 1:
                copies = f" Given twice and counted once: {count(arm.copies, 'trial')}." * bool(arm.copies)
                notes.append(f"{name} joins the results in {', '.join(arm.sources)}.{copies}")
    return report_of(arms, notes)


def read_trials(path: Path, tiers: Path | None) -> list[Trial]:
    file = results_file(path)
    run = file.parent
    trials = [trial_of(result, run) for result in read_results(file)]
    if not trials:
        raise InputError(f"{file} holds no results yet.")
    return _retiered(trials, tiers, file) if tiers else trials


def _retiered(trials: list[Trial], tiers: Path, file: Path) -> list[Trial]:
    from probe_resume.pipeline.tasks.loaded import UNTIERED
    from probe_resume.pipeline.tasks.manifest import read_manifest, refuse_circular

    manifest = read_manifest(tiers)
    refuse_circular(manifest, file, {trial.model for trial in trials})
    if not any(trial.task in manifest.tiers for trial in trials):
        raise InputError(f"{tiers}: none of its ids is in {file}. Was it made for another task set?")
    return [trial._replace(tier=manifest.tiers.get(trial.task, UNTIERED)) for trial in trials]
