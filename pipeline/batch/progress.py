"""Shows a running batch: redrawn in a terminal, as plain lines in a file, and stored for `status`."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text
from tqdm import tqdm

from probe_resume.pipeline.batch.budget import BatchBudget
from probe_resume.pipeline.core.records import Outcome, Result, TrialKey, Usage
from probe_resume.pipeline.core.text import visible
from probe_resume.pipeline.runs.status import TrialStatus, write_status

_SECONDS_BETWEEN_DRAWINGS = 0.4
_SECONDS_BETWEEN_LOG_LINES = 30
_COUNTED_APART: tuple[Outcome, ...] = ("excluded", "error")


class Progress:
    def __init__(
        self,
        label: str,
        pending: Sequence[TrialKey],
        outcomes: Counter[Outcome],
        budget: BatchBudget,
        folder: Path,
    ) -> None:
        """`outcomes` are those that the folder holds already, and it adds to them."""
        self.tasks = len({instance_id for instance_id, _, _ in pending})
        self.pending = len(pending)
        self._label, self._outcomes, self._budget, self._folder = label, outcomes, budget, folder
        self._earlier = outcomes.total()
        self._total = self._earlier + self.pending
        self._began = self._logged_at = time.monotonic()
        self._drawn_at = 0.0
        console = Console(stderr=True)
        self._live = None
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        else:
            self._say(self._summary())
        return self

    def __exit__(self, *_: object) -> None:
        self._draw([])
        if self._live:
            self._live.stop()

    def finished(self, result: Result) -> None:
        self._outcomes[result.outcome] += 1
        self.pending -= 1
        if not self._live:
            self._say(f"{self._summary()}. {_name(result.key)}: {result.outcome}")

    def tick(self) -> None:
        now, running = time.monotonic(), list(self._budget.running.copy().values())
        if now - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            self._drawn_at = now
            self._draw(running)
        if not self._live and now - self._logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = now
            self._say(self._summary(), *(f"  {describe(each)}" for each in running))

    def _draw(self, running: list[TrialStatus]) -> None:
        write_status(self._folder, self._total, running)
        if self._live:
            width, height = self._live.console.size
            bar = tqdm.format_meter(
                self._outcomes.total(),
                self._total,
                time.monotonic() - self._began,
                width,
                self._label,
                unit="trial",
                postfix=self._figures(),
                initial=self._earlier,
            )
            shown = max(1, height - 3)
            lines = [bar, *(f"  {visible(describe(each))}" for each in running[:shown])]
            if len(running) > shown:
                lines.append(f"  and {len(running) - shown} more")
            self._live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    def _summary(self) -> str:
        return ", ".join(
            filter(None, [f"{self._label} {self._outcomes.total()}/{self._total}", self._figures()])
        )

    def _figures(self) -> str:
        outcomes, figures = self._outcomes, []
        if scored := outcomes["resolved"] + outcomes["unresolved"]:
            figures.append(f"pass rate {outcomes['resolved'] / scored:.0%}")
        figures += [f"{outcomes[name]} {name}" for name in _COUNTED_APART if outcomes[name]]
        if self._budget.spent.replies:
            figures.append(spending(self._budget.spent))
        return ", ".join(figures)

    @staticmethod
    def _say(*lines: str) -> None:
        print("\n".join(map(visible, lines)), file=sys.stderr, flush=True)


def describe(status: TrialStatus) -> str:
    figures = status.figures()
    times = (tqdm.format_interval(figures[name]) for name in ("phase_seconds", "seconds"))
    line = "{}: {} for {}, {} in all".format(_name(status.key), status.phase, *times)
    return f"{line}, {spending(status.spent)}" if status.spent.replies else line


def spending(spent: Usage) -> str:
    if spent.cost_usd is None:
        return f"{spent.tokens:,} tokens at an unknown price"
    return f"spent ${spent.cost_usd:.2f}"


def _name(key: TrialKey) -> str:
    instance_id, model, number = key
    return f"{instance_id} ({model}, trial {number})"
