"""Run by borrowed.py as `CPU_SECONDS PARSER... < log`, or with no arguments to list the parsers."""

import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

_BROKEN_REPORT = (ValueError, LookupError, TypeError, RecursionError)


def answer(arguments: list[str]) -> list[object]:
    os.environ["PYTHON_DOTENV_DISABLED"] = "1"
    from swebench.harness.log_parsers import PARSER_REGISTRY

    if not arguments:
        return list(PARSER_REGISTRY)
    seconds, *names = arguments
    sys.stdin.reconfigure(encoding="utf-8", newline=None)  # type: ignore[union-attr]
    log = sys.stdin.read()
    signal.setitimer(signal.ITIMER_VIRTUAL, float(seconds))  # CPU time, so that load changes no verdict
    findings: list[object] = []
    for parse in [PARSER_REGISTRY[name] for name in names]:
        with suppress(*_BROKEN_REPORT):  # in which no test is seen to pass
            statuses = parse(log, None)
            passes = passing_lines(parse, log)
            for test, status in statuses.items():
                times = max(1, passes[test]) if status == "PASSED" else 1
                findings += [(test, status)] * times
    return findings


def passing_lines(parse: Callable[[str, None], dict[str, str]], log: str) -> Counter[str]:
    """How many lines, each read by itself, pass each test. A parser keeps only the last of its namesakes."""
    passes: Counter[str] = Counter()
    for line, times in Counter(log.split("\n")).items():
        with suppress(*_BROKEN_REPORT):
            passes.update({test: times for test, status in parse(line, None).items() if status == "PASSED"})
    return passes


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        found = answer(sys.argv[1:])
    print(json.dumps(found))
