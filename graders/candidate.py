"""What is graded: a snapshot, perhaps with files laid over it, so that a patch needs no fork of its own."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from probe_resume.pipeline.sandbox.interface import Change, Entry, Files, Sandbox, Snapshot


@dataclass(frozen=True)
class Candidate:
    initial: Snapshot
    state: Snapshot | None = None  # None: the initial state
    files: Files = field(default_factory=dict)

    @cached_property
    def changes(self) -> dict[str, Change]:
        """Every path that may differ from the initial state."""
        changes = dict(self.state.changes()) if self.state else {}
        existing = {path for path, _ in self.initial.read(self.files)}
        for path, entry in self.files.items():
            changes[path] = "deleted" if entry is None else "modified" if path in existing else "added"
        return changes

    def read(self, paths: Iterable[str]) -> dict[str, Entry]:
        wanted = set(paths)
        below = (self.state or self.initial).read(wanted - self.files.keys())
        return dict(below) | {path: entry for path in wanted if (entry := self.files.get(path))}

    def with_files(self, *layers: Files) -> "Candidate":
        return replace(self, files=stack(self.files, *layers))

    def fork(self, *layers: Files) -> Sandbox:
        """A grading fork with `layers` in place, the later over the earlier."""
        return (self.state or self.initial).grading_fork(stack(self.files, *layers))


def parents(path: str) -> list[str]:
    """The folders above a path, nearest first, without the root."""
    return list(accumulate(path.split("/")[:-1], "{}/{}".format))[path.startswith("/") :][::-1]


def stack(*layers: Files) -> Files:
    """One set of files with the effect of writing each layer in turn."""
    merged: dict[str, Entry | None] = {}
    for layer in layers:
        ends = {path for path, entry in layer.items() if entry is None or entry.kind != "folder"}
        merged = {path: entry for path, entry in merged.items() if ends.isdisjoint(parents(path))}
        for path, entry in layer.items():
            if entry is not None:
                for parent in parents(path):
                    if (above := merged.get(parent)) and above.kind != "folder":
                        del merged[parent]
        merged |= {path: entry for path, entry in layer.items() if entry or ends.isdisjoint(parents(path))}
    return dict(sorted(merged.items()))
