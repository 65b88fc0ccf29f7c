"""Maven, run once for each id as `-Dtest=ID` under `set -x`, since it names no test that passes."""

import re
from collections import deque
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_SELECTION = re.compile(r"-Dtest=([^\s']++)")
# Only a module's totals: a class's own line goes on to give a time, and counts tries that were repeated.
_TOTALS = re.compile(
    r"Tests run: (\d++), Failures: (\d++), Errors: (\d++), Skipped: (\d++)(?:, Flakes: \d++)?$"
)
_NOTHING_RAN = ("Tests are skipped.", "No tests to run.")


def read_maven(lines: list[str]) -> Iterator[Finding]:
    waiting: deque[str] = deque()  # the shell's trace can run ahead of Maven's piped output
    latest = ""
    seen: set[TestStatus] = set()
    for line in map(str.rstrip, lines):
        if line.startswith("+") and len(selected := _SELECTION.findall(line)) == 1:
            if not waiting or waiting[-1] != selected[0]:  # a wrapper's trace repeats the command
                waiting.append(selected[0])
            latest = selected[0]
        elif totals := _TOTALS.search(line):
            run, failures, errors, skipped = totals.groups()
            seen.add(
                "failed" if (failures, errors) != ("0", "0") else "skipped" if run == skipped else "passed"
            )
        elif line.endswith(_NOTHING_RAN):
            seen.add("skipped")
        elif line.endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            # A build also succeeds where the pom skips tests or ignores their failures.
            if line.endswith("FAILURE") or "failed" in seen:
                yield waiting.popleft() if waiting else latest, "failed"
            elif waiting:
                yield waiting.popleft(), "skipped" if seen == {"skipped"} else "passed"
            seen.clear()
