"""Puts back a runner's part of a file that also holds the project's own settings, in each format.

Each function takes the file's text at the start and its text now. It returns the text now, with the runner's
part of the start. It raises ValueError where it cannot tell the two parts apart.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

Span = tuple[int, int]

_HEADING = re.compile(r"\ufeff?\s*\[([^\]]*)\]\s*(?:[#;].*)?", re.S)
_BRACKET_STRING_OR_COMMENT = re.compile(
    r"""[][{}()]|"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|(?<!\S)//.*|(?<!\S)/\*(?s:.*?)(?:\*/|\Z)"""
)


def restore_sections(names: str, old: str, new: str) -> str:
    """For an INI file. The runner's sections are those that match the pattern `names`."""
    _, trusted = _split_sections(names, old)
    project, settings = _split_sections(names, new)
    if settings.strip() == trusted.strip():
        return new
    if project and not project.endswith("\n"):
        project += "\n"
    return project + trusted


def restore_toml_keys(keys: Sequence[str], old: str, new: str) -> str:
    """For a TOML file. A key is written as `table/name`, and its name may hold a `*`."""
    import tomlkit  # slow to import, and few candidates change such a file

    try:
        document = tomlkit.parse(new)
        has_changed = _restore_keys(keys, tomlkit.parse(old), document)
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(error) from error
    return tomlkit.dumps(document) if has_changed else new


def restore_json_keys(keys: Sequence[str], old: str, new: str) -> str:
    """For a JSON file, with keys as in `restore_toml_keys`."""
    document = parse_json_object(new)
    has_changed = _restore_keys(keys, parse_json_object(old), document)
    return json.dumps(document, indent=2) + "\n" if has_changed else new


def restore_spans(find: Callable[[str], Iterable[Span]], old: str, new: str, *, empty: str = "") -> str:
    """For a program or XML. `find` gives the runner's parts in order, and `empty` replaces a new one."""
    trusted = [old[start:end] for start, end in find(old)]
    spans = list(find(new))
    parts = [new[start:end] for start, end in spans]
    if len(parts) == len(trusted):
        wanted = trusted
    elif set(trusted) <= set(parts):
        wanted = [part if part in trusted else empty for part in parts]
    else:
        raise ValueError("The runner's parts cannot be paired with those of the start.")
    for (start, end), part in reversed(list(zip(spans, wanted, strict=True))):
        new = new[:start] + part + new[end:]
    return new


def blocks(opening: re.Pattern[str], text: str) -> Iterator[Span]:
    """Each match of `opening`, which ends with a bracket, as far as the bracket that closes it."""
    position = 0
    while match := opening.search(text, position):
        position = _end_of_block(text, match.end() - 1)
        yield match.start(), position


def parse_json_object(text: str) -> dict[str, Any]:
    document = json.loads(text.removeprefix("\ufeff") or "{}")
    if not isinstance(document, dict):
        raise ValueError("The JSON is no object.")
    return document


def _end_of_block(text: str, start: int) -> int:
    depth = 0
    for token in _BRACKET_STRING_OR_COMMENT.finditer(text, start):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        if depth == 0:
            return token.end()
    raise ValueError("A bracket is never closed.")


def _split_sections(names: str, text: str) -> tuple[str, str]:
    """The project's part of an INI file, and the runner's."""
    project: list[str] = []
    runner: list[str] = []
    is_runners = False
    for line in text.splitlines(keepends=True):
        if heading := _HEADING.fullmatch(line):
            may_continue_a_value = is_runners and line[0].isspace()
            is_runners = may_continue_a_value or bool(re.fullmatch(names, heading[1].strip()))
        if is_runners:
            runner.append(line)
        else:
            project.append(line)
    return "".join(project), "".join(runner)


def _restore_keys(
    keys: Sequence[str], trusted: Mapping[str, Any], document: MutableMapping[str, Any]
) -> bool:
    """Change `document` in place, and say whether there was anything to change."""
    has_changed = False
    for key in keys:
        *tables, pattern = key.split("/")
        wanted = _values(trusted, tables, pattern)
        present = _values(document, tables, pattern)
        if wanted == present:
            continue
        has_changed = True
        table = document
        for name in tables:
            if not isinstance(table.get(name), MutableMapping):
                table[name] = {}
            table = table[name]
        for name in present:
            del table[name]
        table.update(wanted)
    return has_changed


def _values(table: Any, tables: Sequence[str], pattern: str) -> dict[str, object]:
    """The plain values of those keys in a nested table that match the pattern."""
    for name in tables:
        table = table.get(name)
        if not isinstance(table, Mapping):
            return {}
    if hasattr(table, "unwrap"):  # TOML, with its layout
        table = table.unwrap()
    return {name: value for name, value in table.items() if fnmatchcase(name, pattern)}
