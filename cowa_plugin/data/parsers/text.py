"""Read a user's text file as numbered lines, table rows or JSON."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cowa_plugin import limits
from cowa_plugin.errors import CowaError
from cowa_plugin.files import decode_cell, read_text

TABLE_SUFFIXES = (".csv", ".tsv")
LIST_SUFFIXES = (".txt", *TABLE_SUFFIXES)
INTEGER_PATTERN = re.compile(r"-?\d{1,9}")


class Row(NamedTuple):
    line_number: int | str
    """The 1-based line on which the row starts, or its position in a JSON or XML file: `record 3`."""
    cells: list[str]


def read_bounded_text(file: Path) -> str:
    """Return the text of `file`, or raise a `CowaError` if it is empty or exceeds the size limits."""
    limits.check_limit(file.stat().st_size, limits.MAX_LIST_BYTES, file, "bytes")
    text = read_text(file).rstrip()
    limits.check_limit(text.count("\n") + 1, limits.MAX_IMAGE_COUNT, file, "lines")
    if not text:
        raise CowaError(f"{file}:1: the list is empty")
    return text


def split_numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return (line number, stripped line) for each non-blank line."""
    return [(number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line]


def detect_delimiter(text: str) -> str:
    """Return the delimiter on the most lines. Commas lose ties, since they may be decimal separators."""
    lines = text[:20_000].split("\n")
    return max("\t;,", key=lambda delimiter: sum(delimiter in line for line in lines))


def parse_rows(text: str, file: Path) -> list[Row]:
    """Return the non-blank CSV rows, with cells stripped and trailing empty cells removed."""
    reader = csv.reader(
        io.StringIO(text), delimiter=detect_delimiter(text), skipinitialspace=True, strict=True
    )
    rows = []
    line_number = 1
    try:
        for record in reader:
            cells = [decode_cell(cell.strip()) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise CowaError(
            f"{file}:{line_number}: this row is not valid CSV ({error}); check its quotes"
        ) from None
    return rows


def to_columns(rows: Sequence[Row], column_count: int, file: Path) -> list[list[str]]:
    limits.check_limit(len(rows) * column_count, limits.MAX_CELL_COUNT, file, "cells")
    return [
        [cells[index] if index < len(cells) else "" for _, cells in rows] for index in range(column_count)
    ]


def parse_integer(cell: str) -> str | None:
    """Return the digits of an integer `cell`, or `None`. Accepts float formats: `3.0` and `3.00E+00`."""
    normalized = unicodedata.normalize("NFKC", cell)
    if (
        re.fullmatch(r"-?\d{1,9}\.\d{1,20}|\d(\.\d{1,20})?[eE]\+0\d", normalized)
        and float(normalized).is_integer()
    ):
        normalized = str(int(float(normalized)))
    return normalized if INTEGER_PATTERN.fullmatch(normalized) else None


def normalize_column_name(name: str) -> str:
    """Return one key for `File Name`, `file_name` and `filename`."""
    return re.sub(r"[\W_]", "", name.casefold())


def find_columns(header: Sequence[str], keys: Collection[str]) -> list[int]:
    """Return the indices of the columns whose normalized name is in `keys`."""
    return [index for index, name in enumerate(header) if normalize_column_name(name) in keys]


def parse_json(
    text: str, file: Path, build_object: Callable[..., object] = tuple, first_line: int = 1
) -> Any:
    """Parse JSON. By default, objects become tuples of (key, value) pairs, which preserves duplicate keys."""
    try:
        return json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        line_number = first_line + error.lineno - 1
        raise CowaError(f"{file}:{line_number}: this is not valid JSON ({error.msg})") from None
    except CowaError:
        raise
    except RecursionError, ValueError:
        raise CowaError(f"{file} is nested too deeply, or contains too long a number") from None
