"""`cargo test`. Ids are paths such as `module::tests::name`."""

from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_WORDS: dict[str, TestStatus] = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}


def read_cargo(lines: list[str]) -> Iterator[Finding]:
    running = ""
    listing_failures = False
    for line in lines:
        if listing_failures and line.startswith("    "):
            yield line.strip(), "failed"
            continue
        listing_failures = line == "failures:"
        result = line.strip()
        name, dots, rest = f"{result} ".partition(" ... ")
        if dots and name.startswith("test "):
            running = name.removeprefix("test ").removesuffix(" - should panic").strip()
            result = rest.strip()
        # With one thread, what a test prints comes between its name and its result.
        if running and (status := _WORDS.get("ignored" if result.startswith("ignored, ") else result)):
            yield running, status
            running = ""
