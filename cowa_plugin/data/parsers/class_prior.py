"""Parse files that specify a class prior."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cowa_plugin.data.names import ClassIndex
from cowa_plugin.data.parsers.text import (
    Row,
    detect_delimiter,
    find_columns,
    parse_json,
    parse_rows,
    read_bounded_text,
    split_numbered_lines,
    to_columns,
)
from cowa_plugin.errors import CowaError

_VALUE_COLUMNS = {
    "share",
    "shares",
    "count",
    "counts",
    "fraction",
    "proportion",
    "percent",
    "percentage",
    "n",
}
_NUMBER = r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)? ?%?"
_NAME_AND_NUMBER = re.compile(rf"(.*?[^\s,;:=])\s*[\s:=]\s*({_NUMBER})")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?')
_GROUPED_INTEGER = r"[1-9]\d{0,2}(?:[%s]\d{3})+"
"""An integer with thousands separators; `%s` is the separator."""


class _PriorEntry(NamedTuple):
    location: str
    name: str
    number: str


def read_class_prior(file: Path, classes: Sequence[str]) -> list[float]:
    """Return an unnormalized weight for each of `classes`, with 0 for those that `file` omits.

    The file has a class and its count, fraction or percentage on each line or row, or is a JSON object.
    """
    text = read_bounded_text(file)
    class_index = ClassIndex(classes)
    if text.lstrip().startswith("{"):
        entries = _parse_json_entries(text, file)
        decimal_separator = "."
    else:
        entries = _parse_row_entries(_split_rows(text, file), file, class_index)
        decimal_separator = _detect_decimal_separator(entries, detect_delimiter(text))
    values = [0.0] * len(classes)
    locations: dict[int, str] = {}
    has_percentages = any("%" in entry.number for entry in entries)
    for entry in entries:
        index = class_index.get_index(entry.name, entry.location)
        if index in locations:
            raise CowaError(f"{entry.location}: {entry.name!r} already has a value, at {locations[index]}")
        locations[index] = entry.location
        values[index] = _parse_value(entry, decimal_separator)
        if values[index] and "%" not in entry.number and has_percentages:
            raise CowaError(f"{entry.location}: {entry.number} has no % sign, but other values have one")
    if not any(values):
        raise CowaError(f"{file} gives no class a value above 0")
    return values


def _parse_json_entries(text: str, file: Path) -> list[_PriorEntry]:
    pairs = parse_json(text, file)
    keys = (match for match in _JSON_STRING.finditer(text) if match[1])
    entries = []
    line_number, offset = 1, 0
    for (name, value), key in zip(pairs, keys, strict=False):
        line_number += text.count("\n", offset, key.start())
        offset = key.start()
        entries.append(_PriorEntry(f"{file}:{line_number}", name, str(value)))
    return entries


def _split_rows(text: str, file: Path) -> list[Row]:
    """Split lines such as `cat 20` and `cat: 20`, or else parse `text` as a table."""
    lines = split_numbered_lines(text)
    matches = [_NAME_AND_NUMBER.fullmatch(line[:1000]) for _, line in lines]
    has_tabs = "\t" in text
    if has_tabs or 2 * sum(map(bool, matches)) < len(lines):
        return parse_rows(text, file)
    return [
        Row(number, [match[1].strip("\"'"), match[2]] if match else re.split(r"\s*[:=]\s*|\s+(?=\S+$)", line))
        for (number, line), match in zip(lines, matches, strict=True)
    ]


def _parse_row_entries(rows: list[Row], file: Path, class_index: ClassIndex) -> list[_PriorEntry]:
    is_data = (any(cell in class_index or _is_number(cell) for cell in row.cells) for row in rows)
    start = next((index for index, has_data in enumerate(is_data) if has_data), len(rows))
    header, rows = rows[start - 1].cells if start else [], rows[start:]
    columns = to_columns(rows, max([2, *(len(cells) for _, cells in rows)]), file)
    name_column = max(
        range(len(columns)), key=lambda column: sum(cell in class_index for cell in columns[column])
    )
    remaining = [column for column in range(len(columns)) if column != name_column]
    value_columns = [column for column in remaining if any(map(_is_number, columns[column]))] or remaining[:1]
    for line_number, cells in rows:
        if header and any(len(header) <= column < len(cells) for column in value_columns):
            raise CowaError(
                f"{file}:{line_number}: this row has more cells than the header; quote its commas"
            )
    if len(value_columns) > 1:
        value_columns = [column for column in find_columns(header, _VALUE_COLUMNS) if column in value_columns]
    if len(value_columns) != 1:
        line_number, cells = max(rows, key=lambda row: len(row.cells))
        raise CowaError(
            f"{file}:{line_number}: several of the columns {', '.join(header or cells)} "
            "could be the class proportion; keep one"
        )
    return [
        _PriorEntry(f"{file}:{row.line_number}", name, _normalize_number(number))
        for row, name, number in zip(rows, columns[name_column], columns[value_columns[0]], strict=True)
    ]


def _normalize_number(number: str) -> str:
    """Remove the spaces or apostrophes that some locales use as thousands separators."""
    return re.sub(r"(?<=\d)[ '](?=\d{3}\b|%)", "", unicodedata.normalize("NFKC", number))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, _normalize_number(cell)))


def _detect_decimal_separator(entries: Sequence[_PriorEntry], delimiter: str) -> str:
    """Infer it from a number such as `0,5`. `1,200` is ambiguous, unless `delimiter` is a comma."""
    with_separator = [
        entry for entry in entries if _is_number(entry.number) and re.search("[.,]", entry.number)
    ]
    for entry in with_separator:
        if not re.fullmatch(_GROUPED_INTEGER % ".", entry.number) and not re.fullmatch(
            _GROUPED_INTEGER % ",", entry.number
        ):
            return re.findall("[.,]", entry.number)[-1]
    for entry in with_separator:
        if delimiter == ";" or (delimiter != "," and "," in entry.number):
            raise CowaError(
                f"{entry.location}: {entry.number} may have a thousands or a decimal separator; "
                "write thousands without one, or add a decimal"
            )
    return "."


def _parse_value(entry: _PriorEntry, decimal_separator: str) -> float:
    integer_part, separator, fraction_part = entry.number.removesuffix("%").partition(decimal_separator)
    thousands_separator = "," if decimal_separator == "." else "."
    if re.fullmatch(_GROUPED_INTEGER % thousands_separator, integer_part):
        integer_part = integer_part.replace(thousands_separator, "")
    try:
        value = (
            math.nan
            if thousands_separator in integer_part
            else float(f"{integer_part}.{fraction_part}" if separator else integer_part)
        )
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise CowaError(
            f"{entry.location}: the value of {entry.name!r} must be a number >= 0, got {entry.number!r}"
        )
    return value / 100 if entry.number.endswith("%") else value
