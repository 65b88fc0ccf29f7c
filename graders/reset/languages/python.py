"""Python: pytest, unittest, tox and nose. Which module imports which is in python_source.py."""

import re
from functools import partial

from probe_resume.graders.reset.languages.language import Language
from probe_resume.graders.reset.shared_settings import restore_sections, restore_toml_keys

RUNNERS = ("pytest", "_pytest", "pluggy", "iniconfig", "unittest")
COLLECTED = re.compile(r"(?:tests|test_\w+|\w+_tests?)\.py")  # by some runner. Source has such names too
MODULE = re.compile(r"/\w+\.(?:py|(?:[\w-]+\.)?so)$")
VIRTUAL_ENVIRONMENT = re.compile(r"/\.?venv/")
ENVIRONMENT_FILE = "pyvenv.cfg"  # at the top of every virtual environment
PLUGIN_LIST = "entry_points.txt"  # of an installed package

_PACKAGES = r"/(?:site|dist)-packages/"
PATH_FILE = re.compile(rf"{_PACKAGES}[^/]+\.pth$")
# What Python or pytest may read as it starts.
INTERPRETER_INPUT = re.compile(r"\.(?:pyc?|pth)$|/(?:\.?pytest\.(?:ini|toml)|entry_points\.txt)$|^/[^/]+$")
# The runners, their plugins and what they are built on.
_RUNNER_MODULES = (
    r"_?pytest\w*|py|pluggy|iniconfig|packaging|tomli?|exceptiongroup|xdist|execnet|_?hypothesis\w*"
    r"|tox\w*|nose2?|unittest2?|mock|coverage"
)
_AS_A_MODULE = r"(?:\.py$|\.[\w.-]*so$|/|$)"

LANGUAGE = Language(
    code=(r"\.(?:py[ix]?|px[di])$",),
    runner_settings=(rf"/conftest{_AS_A_MODULE}", r"/(?:\.?pytest\.(?:ini|toml)|noxfile\.py|\.coveragerc)$"),
    shared_settings={
        r"pyproject\.toml": partial(restore_toml_keys, ["tool/pytest", "tool/tox", "tool/coverage"]),
        r"setup\.cfg": partial(restore_sections, r"(?:tool:)?pytest|tox:.*|testenv.*|coverage:.*|nosetests"),
        r"tox\.ini": partial(restore_sections, r"pytest|tox|testenv.*|coverage:.*"),
        re.escape(PLUGIN_LIST): partial(restore_sections, r"pytest11|tox|hypothesis|nose\.plugins.*"),
    },
    start_up_code=(
        rf"/(?:sitecustomize|usercustomize){_AS_A_MODULE}",
        r"/(?:pyvenv\.cfg|python[\d.]*\._pth)$",
        rf"{_PACKAGES}__editable__",
        r"\.py[co]$",
    ),
    installed_runner=(rf"{_PACKAGES}(?:{_RUNNER_MODULES})(?:[-./]|$)",),
    toolchain=(
        r"/lib(?:64)?/python[\d.]+(?:\.zip$|/(?!(?:site|dist)-packages(?:/|$)))",
        r"/\.condarc$|/\.?pip/pip\.conf$|/etc/(?:pip\.conf|conda/|python)",
    ),
    toolchain_programs=(rf"{_PACKAGES}[^/]+/(?:.*/)?_?test(?:ing)?/",),  # assertions, such as numpy.testing
    caches=(r"/(?:__pycache__|\.pytest_cache|\.hypothesis|\.[nt]ox)(?:/|$)",),
    package_folders=(_PACKAGES,),
    compiled_source=(r"\.(?:pyx|px[di])$",),
)
