"""One page for each trial, in a folder beside the report."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import quote

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Event
from probe_resume.pipeline.report.evidence import clipped, timeline, trial_files
from probe_resume.pipeline.report.rendering import TEMPLATES, write_page
from probe_resume.pipeline.report.trials import Trial

_OUR_PAGE = re.compile(r"[0-9a-f]{20}\.html")


class TrialPages:
    """A page is named by a hash of what it shows, so reporting again writes only those that changed."""

    def __init__(self, report_page: Path, run: Path) -> None:
        self._report_name = report_page.name
        self._run = run
        self._folder = report_page.with_name(f"{report_page.stem}-trials")
        self._wanted: set[str] = set()
        if self._folder.is_symlink():
            raise InputError(f"{self._folder} is a link. Remove it, so that trial pages can go there.")

    def link(self, trial: Trial) -> str | None:
        """Write the trial's page and give its address, if the trial left anything to show."""
        files = trial_files(trial.run or self._run, trial.folder)
        if not files:
            return None
        stamps = sorted((name, (s := file.stat()).st_size, s.st_mtime_ns) for name, file in files.items())
        name = (
            digest(repr(trial._replace(run=None)), ascii(stamps), ascii(self._report_name), _look()) + ".html"
        )
        self._wanted.add(name)
        if not (self._folder / name).is_file():
            self._folder.mkdir(exist_ok=True)
            write_page(
                self._folder / name,
                "trial.html",
                trial=trial,
                timeline=timeline(trial, files),
                back=f"../{quote(self._report_name)}",
                clipped=clipped,
                is_event=lambda step: isinstance(step, Event),
            )
        return f"{quote(self._folder.name)}/{name}"

    def remove_stale(self) -> None:
        for page in self._folder.glob("*.html"):
            if _OUR_PAGE.fullmatch(page.name) and page.name not in self._wanted:
                page.unlink(missing_ok=True)


@cache
def _look() -> str:
    return digest([(TEMPLATES / name).read_bytes() for name in ("base.html", "trial.html", "page.css")])
