"""Reading test results from a runner's output, by the `log_parser` that a row names."""

from probe_resume.graders.logs.readers import PYTHON_PARSERS, read_log, require_reader

__all__ = ["PYTHON_PARSERS", "read_log", "require_reader"]
