"""Reading test results from a runner's output, by the `log_parser` that a row names."""

from probe_resume.graders.logs.readers import (
    PYTHON_PARSERS,
    read_log,
    read_results,
    readable_log,
    require_reader,
)
from probe_resume.graders.logs.results import LogResults

__all__ = ["PYTHON_PARSERS", "LogResults", "read_log", "read_results", "readable_log", "require_reader"]
