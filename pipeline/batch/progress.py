"""The progress bar: trials done, time left, pass rate so far and spend."""

import sys
import threading
from collections import Counter

from tqdm import tqdm

from probe_resume.pipeline.batch.ledger import Ledger
from probe_resume.pipeline.core.records import Outcome

_SECONDS_BETWEEN_LOG_LINES = 30
_COUNTED_APART: tuple[Outcome, ...] = ("excluded", "error")
tqdm.set_lock(threading.RLock())  # its own would leave a named semaphore behind after SIGKILL


class Progress:
    def __init__(self, label: str, pending: int, finished: Counter[Outcome], ledger: Ledger) -> None:
        self._outcomes = finished
        self._ledger = ledger
        self._bar = tqdm(
            desc=label,
            initial=finished.total(),
            total=finished.total() + pending,
            unit="trial",
            postfix=self._figures(),
            miniters=0,
            smoothing=0,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES,
        )

    def update(self, outcome: Outcome | None) -> None:
        if outcome:
            self._outcomes[outcome] += 1
        self._bar.set_postfix_str(self._figures(), refresh=False)
        self._bar.update(1 if outcome else 0)

    def close(self) -> None:
        self._bar.close()

    def _figures(self) -> str:
        outcomes, spent = self._outcomes, self._ledger.spent
        figures = []
        if scored := outcomes["resolved"] + outcomes["unresolved"]:
            figures.append(f"pass rate {outcomes['resolved'] / scored:.0%}")
        figures += [f"{outcomes[name]} {name}" for name in _COUNTED_APART if outcomes[name]]
        if spent.cost_usd is None:
            figures.append(f"{spent.input_tokens + spent.output_tokens:,} tokens at an unknown price")
        elif spent.replies:
            figures.append(f"spent ${spent.cost_usd:.2f}")
        return ", ".join(figures)
