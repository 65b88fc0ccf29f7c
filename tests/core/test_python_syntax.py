import ast
import gc
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import probe_resume
from probe_resume.pipeline.core.python_syntax import parse_literal, parse_module

NESTED = "[" + "[[1, 2], {'a': (3,)}], " * 400 + "]"


@pytest.fixture
def threads_switch_in_collections():
    """As they do whenever the collector frees an object that has a finaliser."""

    def let_others_run(*_):
        time.sleep(0.0001)

    gc.callbacks.append(let_others_run)
    yield
    gc.callbacks.remove(let_others_run)


def deep_in_the_stack(depth, work):
    return deep_in_the_stack(depth - 1, work) if depth else work()


def test_threads_parse_at_once(threads_switch_in_collections):
    def parse(depth):
        return deep_in_the_stack(depth, lambda: (len(parse_module(NESTED).body), len(parse_literal(NESTED))))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(parse, range(16))) == {(1, 400)}


def test_a_parse_that_a_library_disturbs_is_done_again():
    disturbances = [lambda: ast.parse("1 + 1")]

    def disturb(*_):
        if disturbances:
            disturbances.pop()()

    gc.collect()
    gc.callbacks.append(disturb)
    try:
        assert len(parse_literal(NESTED)) == 400
    finally:
        gc.callbacks.remove(disturb)
    assert not disturbances


def test_an_unknown_escape_gives_no_warning():
    assert parse_literal(r"['a\d']") == ["a\\d"]


def test_no_other_module_parses_python():
    root = Path(probe_resume.__file__).parent
    sources = [path for name in ("graders", "pipeline") for path in (root / name).rglob("*.py")]
    callers = [path.name for path in sources if re.search(r"\bast\.(parse|literal_eval)\(", path.read_text())]
    assert callers == ["python_syntax.py"]
