"""What a Python file imports, which checks it defines, and its doctests. Nothing is run."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import accumulate
from posixpath import basename, dirname

from probe_resume.graders.candidate import parents

_Scope = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_ASSERTION = re.compile(r"(?m)^\s*(?:assert\b|raise AssertionError|[\w.]*\b(?:assert\w*|fail)\()")
_DOTTED = re.compile(r"\w[\w.]{0,200}")


def module_of(path: str) -> str:
    """The path without its suffix, or a package's folder."""
    return f"{dirname(path)}/{basename(path).partition('.')[0]}".removesuffix("/__init__")


def imported(path: str, source: bytes, roots: Iterable[str], *, by_strings: bool = False) -> set[str]:
    """The modules that it may import, from `roots` or a folder above it, as `module_of` gives them."""
    above = parents(path)
    anywhere, modules = [*above, *roots], set[str]()
    for node in ast.walk(_parse(source)):
        folders, names = anywhere, []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            folders = above[node.level - 1 : node.level] if node.level else anywhere
        elif by_strings and isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value] if _DOTTED.fullmatch(node.value) else []
        for name in names:
            modules |= {
                f"{x}/{part}" for x in folders for part in accumulate(name.split("."), "{}/{}".format)
            }
    return modules


def checks_in(source: bytes) -> set[str]:
    """Its fixtures, and its functions that end in an assertion and return nothing. "pytest" for a hook."""
    names = set()
    for _, scope in _scopes("", _parse(source)):
        if not isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if scope.name.startswith("pytest_"):
            names.add("pytest")
        values = (node.value for node in ast.walk(scope) if isinstance(node, ast.Return))
        returns = any(value and not isinstance(value, ast.Constant) for value in values)
        last = [ast.unparse(x) for x in scope.body[-2:] if not isinstance(x, ast.Return)][-1:]
        is_fixture = b"pytest" in source and any("fixture" in ast.unparse(x) for x in scope.decorator_list)
        if is_fixture or (not returns and any(map(_ASSERTION.search, last))):
            names.add(scope.name)
    return names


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
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])
