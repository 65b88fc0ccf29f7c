"""Rows and lists of ids from JSON, JSON Lines, CSV and Parquet files, gzipped or not."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.text import decode

MAX_FILE_BYTES = 2**30  # after unpacking; SWE-bench Verified is 9 MB
MAX_ROWS = 500_000
GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"

Row = dict[str, object]
Placed = tuple[str, Row]  # where the row stands, in words that can start a message

_ID = "instance_id"
_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 100
_NOT_BLANK = re.compile(r"\S")
# Numbers with a point stay as they were written, or Python 3.10 would become 3.1.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None)


def read_rows(path: Path, id_column: str = _ID) -> Iterator[Placed]:
    """Every row of a file, whose content tells its format. An object keyed by id is a row for each id."""
    return checked_rows(str(path), _values(path, id_column), id_column)


def checked_rows(source: str, values: Iterable[tuple[str, object]], id_column: str = _ID) -> Iterator[Placed]:
    for count, (place, value) in enumerate(_unkeyed(values, id_column)):
        if count == MAX_ROWS:
            raise InputError(f"{source}: over the limit of {MAX_ROWS:,} rows. Split it.")
        if not isinstance(value, dict):
            raise InputError(f"{place}: expected an object with named columns, found {value!r:.60}")
        yield place, value


def read_ids(path: Path) -> list[str]:
    """One id on each line, a JSON list of ids, or rows with an instance_id column."""
    ids = []
    for place, value in _unkeyed(_values(path, _ID, headless=True), _ID):
        cells = by_column(value) if isinstance(value, dict) else {_ID: value}
        if not isinstance(name := cells.get(_ID), str | int):
            raise InputError(f"{place}: expected an id, or a row with `instance_id`")
        ids.append(str(name).strip())
    if not any(ids):
        raise InputError(f"{path}: lists no ids")
    return list(filter(None, ids))


def _values(path: Path, id_column: str, *, headless: bool = False) -> Iterator[tuple[str, object]]:
    """With `headless`, text without a header is a value on each line."""
    data = read_bytes(path)
    if data.startswith(PARQUET_MAGIC):
        return _parquet_rows(path, data)
    text = decode(data, path)
    first = _NOT_BLANK.search(text)
    if not first or first[0] in "[{":
        return _json_values(path, text)
    lines = io.StringIO(text, newline="")
    csv.field_size_limit(MAX_FILE_BYTES)
    for above, line in enumerate(islice(lines, _MAX_LINES_ABOVE_HEADER)):
        if delimiter := _header_delimiter(line, id_column):
            return _csv_rows(path, chain([line], lines), delimiter, above)
    if {".json", ".jsonl"} & set(path.suffixes[-2:]):
        return _json_values(path, text)
    if headless:
        numbered = enumerate(map(str.strip, text.splitlines()), 1)
        return ((f"{path}, line {n}", line.strip('"')) for n, line in numbered if not line.startswith("#"))
    raise InputError(f"{path}: neither JSON nor Parquet, nor CSV with the column `{id_column}`")


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def read_bytes(path: Path) -> bytes:
    try:
        refuse_large(path, path.stat().st_size)
        with path.open("rb") as file:
            data = _read_to_limit(path, file)
        if not data.startswith(GZIP_MAGIC):
            return data
        # Measured first, so that a bomb is refused without ever being held in memory.
        with gzip.open(io.BytesIO(data)) as packed:
            refuse_large(path, packed.seek(MAX_FILE_BYTES + 1))
        return gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: damaged or cut-off gzip data ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def refuse_large(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES // 2**20:,} MiB, unpacked. Split it.")


def _read_to_limit(path: Path, file: io.BufferedReader) -> bytes:
    """A pipe has no size to check beforehand."""
    data = io.BytesIO()
    while chunk := file.read(2**20):
        data.write(chunk)
        refuse_large(path, data.tell())
    return data.getvalue()


def _unkeyed(values: Iterable[tuple[str, object]], id_column: str) -> Iterator[tuple[str, object]]:
    for place, value in values:
        if not (isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values())):
            yield place, value
        elif id_column in value:  # column by column, as pandas writes JSON unless told otherwise
            for index in value[id_column]:
                yield f"{place}, row {index!r}", {name: cells.get(index) for name, cells in value.items()}
        else:
            for name, row in value.items():
                yield f"{place}, key {name!r}", {id_column: name} | row


def _json_values(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """One value after another, however they are spread over lines. A list gives its items."""
    end, counted, line = 0, 0, 1
    while start := _NOT_BLANK.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            near = text[max(counted, error.pos - 10) : error.pos + 10]
            raise InputError(f"{path}, line {line}: broken JSON ({where}, near {near!r})") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {line}: JSON nested too deeply, or a number too long") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def column_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def by_column(row: Mapping[str, object]) -> Row:
    return {column_name(name): cell for name, cell in row.items()}


def _header_delimiter(line: str, id_column: str) -> str | None:
    """The header is the line that has `id_column` as one of its cells."""
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if id_column in map(column_name, cells):
            return delimiter
    return None


def _csv_rows(path: Path, lines: Iterable[str], delimiter: str, above: int) -> Iterator[Placed]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}, line {above + 1}"
    try:
        header = next(reader)
        names = [column_name(name) for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise InputError(f"{place}: two columns have the same name")
        while True:
            place = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < len(names) or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{place}: {len(cells)} cells under a header of {len(header)}")
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise InputError(f"{place}: broken CSV ({error})") from None


def _parquet_rows(path: Path, data: bytes) -> Iterator[Placed]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        refuse_large(path, sum(group.total_byte_size for group in groups))
        number = size = 0
        for batch in table.iter_batches(batch_size=16):
            size += batch.nbytes  # the stated sizes count a repeated value once
            refuse_large(path, size)
            for row in batch.to_pylist():
                number += 1
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: damaged or cut-off Parquet data ({error})") from None
