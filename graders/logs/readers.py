"""Which reader goes with which `log_parser`."""

import re

from probe_resume.graders.logs import borrowed, javascript, pytest_output
from probe_resume.graders.logs.findings import Reader, settle
from probe_resume.graders.logs.junit import read_junit
from probe_resume.graders.logs.other_languages import (
    read_cargo,
    read_go,
    read_maven,
    read_phpunit,
    read_rspec,
)
from probe_resume.graders.logs.sympy_output import read_sympy
from probe_resume.graders.logs.unittest_output import read_unittest
from probe_resume.pipeline.core.records import TestStatus

_IN_PYTHON: dict[Reader, str] = {
    pytest_output.read_pytest: "pytest pytest_v2 astroid astropy flask marshmallow pvlib pyvista scikit "
    "seaborn sphinx sqlfluff xarray",
    pytest_output.read_with_short_paths: "pytest_options pydicom pylint requests",
    pytest_output.read_with_button_numbers: "matplotlib",
    read_unittest: "django unittest",
    read_sympy: "sympy",
}
_NAMES: dict[Reader, str] = {
    **_IN_PYTHON,
    read_go: "gotest",
    read_cargo: "cargo",
    javascript.read_jest: "jest jest_json immutable_js",
    javascript.read_vitest: "vitest",
    read_maven: "maven",
    read_phpunit: "phpunit",
    read_rspec: "rspec_transformed_json",
    read_junit: "junit_xml",
}
READERS = {f"parse_log_{name}": reader for reader, names in _NAMES.items() for name in names.split()}
PYTHON_PARSERS = {f"parse_log_{name}" for names in _IN_PYTHON.values() for name in names.split()}

_TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")
_LINE_END = re.compile(r"\r\n?|\n")  # str.splitlines would also split at characters that ids may hold


def require_reader(parser: str) -> None:
    """Raise InputError, before any money is spent, unless logs for `parser` can be read here."""
    if parser not in READERS:
        borrowed.require(parser, ours=READERS)


def read_log(parser: str, log: str) -> dict[str, TestStatus]:
    """The status of each test in `log`. A test appears under every id that rows may list it by."""
    require_reader(parser)
    if parser not in READERS:
        return settle(borrowed.read(parser, log))
    return settle(READERS[parser](_LINE_END.split(_TERMINAL_CODE.sub("", log))))
