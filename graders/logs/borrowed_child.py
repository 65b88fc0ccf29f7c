"""Run by borrowed.py as `CPU_SECONDS PARSER... < log`, or with no arguments to list the parsers."""

import json
import os
import signal
import sys
from contextlib import redirect_stdout, suppress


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
        # A broken report, in which no test is seen to pass.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            findings.extend(parse(log, None).items())
    return findings


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        found = answer(sys.argv[1:])
    print(json.dumps(found))
