"""Cells, in the forms that JSON, CSV and data frames give them."""

import io
import json
import re
import tokenize
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, ValidationError

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.python_syntax import parse_literal
from probe_resume.pipeline.tasks.files import Row, by_column

MAX_ID_CHARS = 1000
MAX_STATEMENT_CHARS = 4_000_000  # about a million tokens
MAX_LITERAL_CHARS = 2**24  # Python's parser needs far more memory than the text it reads


def structure(cell: object) -> object:
    """A list or an object, which a flat file holds as JSON or as a Python literal."""
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return []
    try:
        return json.loads(cell, parse_float=str)
    except (ValueError, RecursionError):
        return _python_literal(cell.strip())


def _python_literal(cell: str) -> object:
    if len(cell) > MAX_LITERAL_CHARS:
        raise ValueError(f"not JSON, and over the limit of {MAX_LITERAL_CHARS:,} characters for a literal")
    try:
        value = parse_literal(cell)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"neither JSON nor a Python literal: {cell!r:.60}") from None
    # NumPy prints ['a' 'b'], which Python would read as the one id 'ab'.
    if isinstance(value, list) and len(value) == 1 and _is_several_strings(cell):
        raise ValueError("a printed NumPy array, which has no commas. Save the lists as JSON")
    return value


def _is_several_strings(cell: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(cell).readline)
    return sum(token.type == tokenize.STRING for token in tokens) > 1


def _lines(cell: object) -> object:
    """A list of shell commands, or just one."""
    if isinstance(cell, str):
        return structure(cell) if re.match(r"""\s*\[\s*['"\]]""", cell) else [cell]
    return cell or ()


def _as_bytes(cell: object) -> object:
    """JSON carries a byte that is not UTF-8 as a lone surrogate."""
    return cell.encode(errors="surrogateescape") if isinstance(cell, str) else cell


Structured = BeforeValidator(structure)
Names = Annotated[tuple[str, ...], Structured]
Commands = Annotated[tuple[str, ...], BeforeValidator(_lines)]
Bytes = Annotated[bytes, BeforeValidator(_as_bytes)]
Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Id = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ID_CHARS)]
Statement = Annotated[str, StringConstraints(min_length=1, max_length=MAX_STATEMENT_CHARS)]


def unix_script(script: bytes) -> bytes:
    """Undo a conversion to CRLF, which the first line shows and which no shell accepts."""
    return script.replace(b"\r\n", b"\n") if script.partition(b"\n")[0].endswith(b"\r") else script


def is_blank(cell: object) -> bool:
    """Null, as JSON, CSV and data frames each spell it."""
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


class UserData(BaseModel):
    """Data as people write it: a number will do for a text."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        str_min_length=0,  # any constraint makes pydantic refuse lone surrogates, which cannot be stored
    )


class Columns(UserData):
    """The columns of a row that we read. Their case does not matter, and others are ignored."""

    @classmethod
    def read(cls, place: str, row: Row) -> Self:
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        cells = {
            name: "" if is_blank(cell) else cell
            for name, cell in by_column(row).items()
            if name in required or not is_blank(cell)
        }
        try:
            return cls.model_validate(cells)
        except ValidationError as error:
            raise InputError(f"{place}: {explain(error)}") from None


class Identified(Columns):
    instance_id: Id


def explain(error: ValidationError) -> str:
    """The first few faults, in the user's terms."""
    faults = []
    for fault in error.errors()[:4]:
        name = ".".join(map(str, fault["loc"]))
        name = name.upper() if name.endswith("_to_pass") else name
        if fault["type"] == "missing":
            faults.append(f"missing `{name}`")
        elif fault["type"] == "extra_forbidden":
            faults.append(f"unknown key `{name}`")
        elif fault["type"] == "string_too_short":
            faults.append(f"`{name}` is empty")
        elif fault["type"] == "string_unicode":
            faults.append(f"`{name}` holds half of a Unicode character, such as \\ud83d by itself")
        elif fault["type"] == "string_too_long":
            faults.append(f"`{name}` is over the limit of {fault['ctx']['max_length']:,} characters")
        else:
            cause = fault["msg"].removeprefix("Value error, ")
            faults.append(f"`{name}`: {cause}" if name else cause)
    return "; ".join(faults)
