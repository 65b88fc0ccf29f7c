"""What a Python file imports, which checks it defines, and its doctests. Nothing is run."""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from posixpath import basename, dirname

from probe_resume.graders.candidate import parents
from probe_resume.pipeline.core.python_syntax import parse_module

_Scope = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_ASSERTION = re.compile(
    rb"(?m)(?:^|:)[ \t]*+(?:assert\b|raise AssertionError|(?:\w+\.)*(?:assert\w*|fail)\()"
)
# Far quicker than parsing each module of a large project, and it reads Python 2 as well.
_IMPORT = re.compile(r"(?m)(?:^|[;:])[ \t]*+(?:from (\.*)([\w.]*) +)?import +(\([^()]*|(?:\\\n|[^\n;])*)")
_QUOTED_NAME = re.compile(r"""['"](\w[\w.]*+)['"]""")
_PROSE = re.compile(rb'(?m)(?:^#| # ).*|"""(?s:.*?)"""')


def module_of(path: str) -> str:
    """The path without its suffix, or a package's folder."""
    return f"{dirname(path)}/{basename(path).partition('.')[0]}".removesuffix("/__init__")


def imported(path: str, source: bytes, roots: Iterable[str], *, strings: bool = False) -> set[str]:
    """The modules that it may import, from `roots` or a folder above it, as `module_of` gives them."""
    text, above, modules = source.decode(errors="replace"), parents(path), set[str]()
    found = _IMPORT.findall(text) + [("", "", x) for x in (_QUOTED_NAME.findall(text) if strings else ())]
    for dots, package, listed in found:
        folders = above[len(dots) - 1 : len(dots)] if dots else [*above, *roots]
        for name in re.findall(r"(?<![\w.])[\w.*]{1,200}", re.sub(r"#.*|\sas\s+\w+", "", listed)):
            parts = accumulate(filter(None, f"{package}.{name}".split(".")), "{}/{}".format)
            modules |= {f"{folder}/{part}" for part in parts for folder in folders}
    return modules


def checks_in(source: bytes, *, methods: bool = True) -> set[str]:
    """Its fixtures, its base classes for tests, and its functions that only end in an assertion.

    "pytest" stands for a hook, and "__main__" for an assertion at the end of the file itself.
    """
    names, lines = set(), source.splitlines()
    uses_pytest = b"pytest" in source
    may_check = uses_pytest or b"TestCase" in source or _ASSERTION.search(source)
    for place, scope in _scopes("", _parse(source if may_check else b"")):
        if place.count(".") > 1 and not methods:
            continue
        ending = [x for x in scope.body[-2:] if not isinstance(x, ast.Return | _Scope)][-1:]
        asserts = any(_ASSERTION.search(b"\n".join(lines[x.lineno - 1 : x.end_lineno])) for x in ending)
        if isinstance(scope, ast.Module):
            names |= {"__main__"} if asserts else set()
        elif isinstance(scope, ast.ClassDef):
            has_tests = any(getattr(x, "name", "").startswith("test") for x in scope.body)
            if not has_tests and any(ast.unparse(x).endswith("TestCase") for x in scope.bases):
                names.add(scope.name)
        elif scope.name.startswith("pytest_"):
            names.add("pytest")
        else:
            values = (node.value for node in ast.walk(scope) if isinstance(node, ast.Return))
            is_fixture = uses_pytest and any("fixture" in ast.unparse(x) for x in scope.decorator_list)
            if is_fixture or (asserts and all(isinstance(x, ast.Constant | None) for x in values)):
                names.add(scope.name)
    return names


def is_data_module(path: str, source: bytes) -> bool:
    """It defines no function or class, so it may as well hold the tests' expected values."""
    return path.endswith(".py") and not re.search(rb"\b(?:def|class|lambda)\b", source)


def without_prose(path: str, source: bytes) -> bytes:
    """A file that only a comment or a docstring mentions is not used."""
    return _PROSE.sub(b"", source) if path.endswith(".py") else source


def names_in(tests: Iterable[bytes]) -> set[str]:
    """The checks that these tests may use. Source that tests itself has tests' names too."""
    return {"pytest", *re.findall(r"\b(?!test|__|setUp|tearDown)\w+", b" ".join(tests).decode("latin-1"))}


def with_doctests_of(trusted: bytes, source: bytes) -> bytes:
    """`source`, with the docstrings of `trusted` wherever either of the two holds examples."""
    theirs, ours = _docstrings(trusted), _docstrings(source)
    for name, place in sorted(ours.items(), key=lambda item: -item[1].start):
        text = trusted[theirs[name]] if name in theirs else b'""'
        if b">>>" in text + source[place]:
            source = source[: place.start] + text + source[place.stop :]
    return source


def _docstrings(source: bytes) -> dict[str, slice]:
    starts = [0, *accumulate(map(len, source.splitlines(keepends=True)))]
    places = {}
    for name, scope in _scopes("", _parse(source)):
        if ast.get_docstring(scope) is not None:
            text = scope.body[0]
            end = starts[(text.end_lineno or 1) - 1] + (text.end_col_offset or 0)
            places[name] = slice(starts[text.lineno - 1] + text.col_offset, end)
    return places


def _scopes(name: str, scope: _Scope) -> Iterator[tuple[str, _Scope]]:
    yield name, scope
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _scopes(f"{name}.{node.name}", node)


def _parse(source: bytes) -> ast.Module:
    try:
        return parse_module(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])
