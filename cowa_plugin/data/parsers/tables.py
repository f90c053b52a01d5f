"""Parse tables with one row per image, and detect their path and label columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cowa_plugin.data.domain import NO_LABEL
from cowa_plugin.data.formats import has_image_suffix
from cowa_plugin.data.names import normalize_unicode
from cowa_plugin.data.parsers.exports import (
    LABEL_STUDIO_COLUMNS,
    decode_local_file_url,
    is_export,
    parse_choices,
    parse_export,
)
from cowa_plugin.data.parsers.text import (
    INTEGER_PATTERN,
    Row,
    find_columns,
    normalize_column_name,
    parse_integer,
    parse_rows,
    read_bounded_text,
    to_columns,
)
from cowa_plugin.errors import CowaError

_PATH_COLUMNS = {
    *(stem + suffix for stem in ("image", "img", "file") for suffix in ("", "s", "id", "name", "path")),
    *("path", "fname", "id", "idcode", "name"),
}
LABEL_COLUMNS = {
    *(stem + suffix for stem in ("label", "class", "category") for suffix in ("", "id", "name")),
    *("labels", "classes", "target"),
}
_NON_LABEL_COLUMNS = {
    *("", "unnamed0", "index", "id", "split", "fold", "width", "height", "size", "date"),
    *("confidence", "originallabel", "score", "caption", "text", "note", "notes", "comment"),
}
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False, "": False}
_MISSING_VALUES = {"N/A", "n/a", "NaN", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}
_MISSING_NUMBERS = {"", "na", "nan", "null"}


class LabeledPath(NamedTuple):
    line_number: int | str
    path: str
    label: str
    """`NO_LABEL` if the cell is empty or the table has no labels."""


def read_table(file: Path, require_labels: bool = True) -> list[LabeledPath]:
    """Return the path and label of each row, without accessing the images.

    Ambiguous labels raise a `CowaError` if `require_labels` is true, and are otherwise `NO_LABEL`.
    """
    text = read_bounded_text(file)
    header, rows = (
        parse_export(text, file) if is_export(text, file) else _split_header(parse_rows(text, file), file)
    )
    for line_number, cells in rows:
        if len(cells) > len(header):
            raise CowaError(
                f"{file}:{line_number}: this row has {len(cells)} cells and the header {len(header)}; "
                "name each column, and quote cells that contain the delimiter"
            )
    if not rows:
        return []
    line_numbers = [row.line_number for row in rows]
    columns = to_columns(rows, len(header), file)
    path_column = _find_path_column(header, columns, file)
    paths = list(map(decode_local_file_url, columns[path_column]))
    if "" in paths:
        raise CowaError(f"{file}:{line_numbers[paths.index('')]}: the cell {header[path_column]!r} is empty")
    metadata_columns = find_columns(header, LABEL_STUDIO_COLUMNS)
    remaining = [
        index for index, name in enumerate(header) if name and index not in (path_column, *metadata_columns)
    ]
    parser = _LabelParser(
        file, line_numbers, [header[index] for index in remaining], [columns[index] for index in remaining]
    )
    labeled_paths = list(
        map(LabeledPath, line_numbers, paths, parser.parse_labels(require_labels), strict=True)
    )
    if find_columns(header, {"annotationid"}):  # Label Studio writes a row for each annotator.
        return list({row[1:]: row for row in labeled_paths}.values())
    return labeled_paths


def is_literal_label(name: str) -> bool:
    """Return whether `read_table` reads a label cell `name` as that name, unlike `N/A` or `1.0`."""
    is_text = bool(name) and name == name.strip() and name.isprintable() and parse_choices(name) == [name]
    return is_text and _normalize_labels([name]) == [normalize_unicode(name)]


def _split_header(rows: list[Row], file: Path) -> tuple[list[str], list[Row]]:
    """Return the header and the data rows. Title rows are skipped, and a missing header is generated."""
    first_image = next(
        (index for index, row in enumerate(rows) if any(map(has_image_suffix, row.cells))), None
    )
    if first_image == 0:
        return [f"column {index + 1}" for index in range(max(len(cells) for _, cells in rows))], rows
    leading_rows = rows[:first_image]
    candidates = [index for index, row in enumerate(leading_rows) if find_columns(row.cells, _PATH_COLUMNS)]
    if not candidates and first_image is None:
        names = ", ".join(rows[0].cells)[:200] if rows else "the columns"
        raise CowaError(f"{file}: no image path column among {names}; rename that column to 'path'")
    header_index = max(candidates or range(len(leading_rows)), key=lambda index: len(rows[index].cells))
    return rows[header_index].cells, rows[header_index + 1 :]


def _find_path_column(header: Sequence[str], columns: Sequence[list[str]], file: Path) -> int:
    """Return the only column with image suffixes. If there are none or several, use the column names."""
    by_suffix = [index for index, cells in enumerate(columns) if any(map(has_image_suffix, cells[:100]))]
    by_name = [index for index in find_columns(header, _PATH_COLUMNS) if index in by_suffix or not by_suffix]
    specific = [index for index in by_name if normalize_column_name(header[index]) not in ("id", "name")]
    for candidates in (by_suffix, by_name, specific, find_columns(header, {"path"})):
        if len(candidates) == 1:
            return candidates[0]
    names = ", ".join(header[index] for index in by_suffix or by_name)
    if not names:
        raise CowaError(f"{file}: no image path among the JSON keys {', '.join(header)[:200]}")
    raise CowaError(f"{file}: each of the columns {names} could be the image path; rename one to 'path'")


class _LabelParser:
    """Extracts labels from the columns other than the path: one label column, or a 0/1 column per class."""

    def __init__(
        self, file: Path, line_numbers: list[int | str], header: list[str], columns: list[list[str]]
    ) -> None:
        self.file = file
        self.line_numbers = line_numbers
        self.header = header
        self.columns = columns
        self.label_columns = find_columns(header, LABEL_COLUMNS) or find_columns(header, {"choice"})
        # The cells of each non-empty column as Booleans, by column index.
        self.booleans = {index: _parse_booleans(cells) for index, cells in enumerate(columns) if any(cells)}
        self.binary_columns = [index for index, values in self.booleans.items() if None not in values]
        # For each row, the names of the binary columns that are 1.
        self.positive_classes = [
            [normalize_unicode(header[index]) for index in self.binary_columns if self.booleans[index][row]]
            for row in range(len(line_numbers))
        ]

    def parse_labels(self, require_labels: bool) -> list[str]:
        if self._is_one_hot():
            return [names[0] for names in self.positive_classes]
        candidates = self._find_candidate_columns()
        if len(candidates) == 1:
            return _normalize_labels(self._parse_label_cells(self.columns[candidates[0]], require_labels))
        if self._is_mostly_binary():
            if require_labels:
                self._check_indicator_rows()
            return [names[0] if len(names) == 1 else NO_LABEL for names in self.positive_classes]
        if self.label_columns or (candidates and require_labels):
            names = ", ".join(self.header[index] for index in candidates)
            raise CowaError(
                f"{self.file}: each of the columns {names} could be the label; "
                "name one 'label', and give the others unrelated names"
            )
        return [NO_LABEL] * len(self.line_numbers)

    def _parse_label_cells(self, cells: list[str], require_labels: bool) -> list[str]:
        """Replace each JSON list of choices with its only item."""
        labels = {}
        for cell in dict.fromkeys(cells):
            choices = parse_choices(cell)
            if require_labels and (choices is None or len(choices) > 1):
                cause = f"this has {', '.join(choices)}" if choices else f"this is JSON: {cell[:100]}"
                line_number = self.line_numbers[cells.index(cell)]
                raise CowaError(f"{self.file}:{line_number}: an image must have one class, but {cause}")
            labels[cell] = choices[0] if choices and len(choices) == 1 else NO_LABEL
        return [labels[cell] for cell in cells]

    def _is_one_hot(self) -> bool:
        """Return whether each row has one 1. A class may itself have a label column's name, like `target`."""
        binary = self.binary_columns
        if len(binary) < 2 or any(len(names) != 1 for names in self.positive_classes):
            return False
        return not self.label_columns or (len(binary) > 2 and set(self.label_columns) <= set(binary))

    def _find_candidate_columns(self) -> list[int]:
        """Return the columns named as labels, or else all non-empty columns that are not known metadata."""
        indices = self.label_columns
        if len(indices) > 1 and _has_same_partition([self.columns[index] for index in indices]):
            # Of redundant columns such as class_id and class_name, prefer the non-numeric one.
            return [min(indices, key=lambda index: all(map(INTEGER_PATTERN.fullmatch, self.columns[index])))]
        metadata_columns = find_columns(self.header, _NON_LABEL_COLUMNS)
        return indices or [index for index in self.booleans if index not in metadata_columns]

    def _is_mostly_binary(self) -> bool:
        """Return whether the columns appear to be class indicators, possibly with invalid rows."""
        if self.label_columns or len(self.booleans) < 2:
            return False
        return all(2 * values.count(None) < len(values) for values in self.booleans.values())

    def _check_indicator_rows(self) -> None:
        for row, names in enumerate(self.positive_classes):
            invalid = [
                self.columns[index][row] for index, values in self.booleans.items() if values[row] is None
            ]
            if invalid or len(names) > 1:
                cause = f"{invalid[0]!r} is neither 0 nor 1" if invalid else f"this has {', '.join(names)}"
                raise CowaError(
                    f"{self.file}:{self.line_numbers[row]}: an image must have one class, but {cause}"
                )


def _parse_booleans(cells: list[str]) -> list[bool | None]:
    """Return `None` for a cell that is neither 0 nor 1."""
    values = {cell: _BOOLEANS.get(parse_integer(cell) or cell.casefold()) for cell in set(cells)}
    return [values[cell] for cell in cells]


def _has_same_partition(columns: Sequence[list[str]]) -> bool:
    """Return whether all `columns` divide the rows into the same groups."""
    group_count = len(set(zip(*columns, strict=True)))
    return all(len(set(cells)) == group_count for cells in columns)


def _normalize_labels(labels: list[str]) -> list[str]:
    """Normalize Unicode and integer formats, and replace missing-value markers with `NO_LABEL`."""
    names = {
        label: NO_LABEL if label in _MISSING_VALUES else normalize_unicode(label) for label in set(labels)
    }
    if all(parse_integer(name) or name.casefold() in _MISSING_NUMBERS for name in names.values()):
        names = {label: parse_integer(label) or NO_LABEL for label in names}
    return [names[label] for label in labels]
