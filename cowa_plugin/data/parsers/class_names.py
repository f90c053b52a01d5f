"""Parse files that list a model's class names."""

import ast
import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cowa_plugin import limits
from cowa_plugin.data.domain import check_classes
from cowa_plugin.data.formats import has_image_suffix
from cowa_plugin.data.names import normalize_unicode
from cowa_plugin.data.parsers.image_lists import infer_class_directories, parse_image_list
from cowa_plugin.data.parsers.tables import LABEL_COLUMNS
from cowa_plugin.data.parsers.text import (
    INTEGER_PATTERN,
    TABLE_SUFFIXES,
    find_columns,
    normalize_column_name,
    parse_integer,
    parse_json,
    parse_rows,
    read_bounded_text,
    split_numbered_lines,
    to_columns,
)
from cowa_plugin.errors import CowaError

_NAME_COLUMNS = {*LABEL_COLUMNS, "name", "names", "displayname", "categories", "classnames"}
_INDEX_COLUMNS = {"index", "idx", "id", "classid", "classindex", "labelid", "categoryid"}
_SEPARATOR = r"\s*(?:[:,;=\t]|->)\s*|\s+-\s+"
# Patterns of a line with an index. An explicit separator has priority over whitespace.
_SEPARATOR_PATTERNS = [
    rf"(?P<index>\d{{1,9}})(?:\.0)?(?:{_SEPARATOR}|[.)]\s+)(?P<name>.+)",
    rf"(?P<name>.+?)(?:{_SEPARATOR})(?P<index>\d{{1,9}}),?",
]
_WHITESPACE_PATTERNS = [r"(?P<index>\d{1,9})\s+(?P<name>.+)", r"(?P<name>.+?)\s+(?P<index>\d{1,9})"]
_MAX_LINE_LENGTH = 1000
_MIN_UNAMBIGUOUS_COUNT = 10
"""With fewer lines, `1 bedroom` and `2 bathrooms` could be names as well as indexed names."""
_YAML_KEY_PATTERN = re.compile(r"\w+:(\s+[\[{#].*)?")
_CODE_PATTERN = re.compile(r"""<\?xml.*|.*</\w+>.*|.*\s[{\[(]|[^\W\d]\w*\s*=\s*[{\[("'].*""")
_UNSUPPORTED_SUFFIXES = (".xml", ".html", ".py", ".ini", ".cfg", ".pbtxt", ".prototxt", ".jsonl")


class _ClassEntry(NamedTuple):
    location: str
    class_index: int
    name: str


def read_class_names(file: Path) -> list[str]:
    """Return the class names in output order, from names with optional indices or from an image list."""
    text = normalize_unicode(read_bounded_text(file))
    lines = [(number, line) for number, line in split_numbered_lines(text) if not line.startswith("# ")]
    if (content := _parse_structured_text(text, [line for _, line in lines], file)) is not None:
        names = _extract_names(content, file)
    elif any(has_image_suffix(word) for _, line in lines[:5] for word in re.split(r'[\s,;"]', line)):
        names = _read_names_from_image_list(file)
    else:
        limits.check_limit(len(lines) - 1, limits.MAX_CLASS_COUNT, file, "classes")
        names = _parse_table(text, file) or _parse_lines(lines, file)
    if "" in names:
        raise CowaError(f"{file}: the class with index {names.index('')} has no name")
    check_classes(names, file)
    return names


def _sort_by_index(entries: Sequence[_ClassEntry], file: Path) -> list[str]:
    """Return the names in index order. Indices must be consecutive from 0 or 1."""
    by_index: dict[int, _ClassEntry] = {}
    for entry in entries:
        previous = by_index.setdefault(entry.class_index, entry)
        if previous is not entry:
            raise CowaError(
                f"{entry.location}: {entry.name!r} and {previous.name!r} share index {entry.class_index}"
            )
    first = 0 if 0 in by_index else 1
    for index in range(first, first + len(by_index)):
        if index not in by_index:
            raise CowaError(
                f"{file} does not define a class order: no class has the index {index}. "
                "Add it; or, if the numbers belong to the names, give the names as a JSON list"
            )
    return [by_index[index].name for index in sorted(by_index)]


def _read_names_from_image_list(file: Path) -> list[str]:
    entries = parse_image_list(file)
    if not all(INTEGER_PATTERN.fullmatch(str(entry.label)) for entry in entries):
        raise CowaError(f"{file} does not define a class order, since its labels are not integers")
    names = infer_class_directories(entries) or {int(str(entry.label)): str(entry.label) for entry in entries}
    return _sort_by_index([_ClassEntry(str(file), *pair) for pair in names.items()], file)


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars such as `no` and `007` as text, and mappings as pairs, like `parse_json`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return tuple(self.construct_pairs(node, deep))


def _parse_structured_text(text: str, lines: Sequence[str], file: Path) -> Any:
    """Parse JSON, YAML or TOML, and reject other structured formats. Return `None` for plain text."""
    suffix = file.suffix.lower()
    is_yaml = any(map(_YAML_KEY_PATTERN.fullmatch, lines)) or all(line.startswith("- ") for line in lines)
    try:
        if suffix == ".toml":
            return parse_json(json.dumps(tomllib.loads(text), default=str), file)
        if suffix in (".yaml", ".yml"):
            return yaml.load(text, _TextLoader) or ""
        if suffix == ".json" or re.match(r"\s*(\{|\[\s*[\"'\[{\d])", text):
            return _parse_object(text, file) or ""
        if is_yaml and suffix not in _UNSUPPORTED_SUFFIXES:
            return yaml.load(text, _TextLoader) or ""
    except (RecursionError, tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())[:300]
        raise CowaError(f"{file} is not valid {'TOML' if suffix == '.toml' else 'YAML'}: {cause}") from None
    if suffix in _UNSUPPORTED_SUFFIXES or any(
        _CODE_PATTERN.fullmatch(line[:_MAX_LINE_LENGTH]) for line in lines
    ):
        raise CowaError(
            f"{file} is XML, source code or a configuration format that is not read as class names; "
            "use one name per line, CSV, JSON, YAML or TOML"
        )
    return None


def _parse_object(text: str, file: Path) -> Any:
    """Parse JSON, or a Python list or dictionary literal."""
    try:
        return parse_json(text, file)
    except CowaError as error:
        try:
            value = ast.literal_eval(text.strip())
        except MemoryError, RecursionError, SyntaxError, TypeError, ValueError:
            raise error from None
    return tuple(value.items()) if isinstance(value, dict) else value


def _extract_names(value: Any, file: Path) -> list[str]:
    """Accept a list of names, or an index-to-name or name-to-index mapping, possibly nested in a config."""
    if isinstance(value, list) and all(isinstance(name, str | int) for name in value):
        return list(map(str, value))
    if isinstance(value, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value):
        for key, item in value:
            is_wrapper = normalize_column_name(str(key)) in {
                *_NAME_COLUMNS,
                "id2label",
                "classtoidx",
                "labelnames",
            }
            if is_wrapper and isinstance(item, list | tuple):
                return _extract_names(item, file)
        # Keras's ImageNet file has [synset, name] for each index.
        pairs = [(key, item[-1] if isinstance(item, list) and item else item) for key, item in value]
        swapped = [pair[::-1] for pair in pairs]
        values_are_indices = all(isinstance(item, int) for _, item in pairs)
        for mapping in [swapped] if values_are_indices else [pairs, swapped]:
            if all(
                INTEGER_PATTERN.fullmatch(str(key)) and isinstance(name, str | int) for key, name in mapping
            ):
                return _sort_by_index(
                    [_ClassEntry(str(file), int(key), str(name)) for key, name in mapping], file
                )
    raise CowaError(
        f"{file} contains neither a list of class names nor a name for each index; "
        "in JSON, YAML or TOML, they must be at the top level or under a key such as 'names'"
    )


def _parse_table(text: str, file: Path) -> list[str] | None:
    """Return `None` unless `file` is a CSV with a single column, an index column or a name column."""
    rows = parse_rows(text, file) if file.suffix.lower() in TABLE_SUFFIXES else []
    if not rows:
        return None
    column_count = max(len(cells) for _, cells in rows)
    if column_count == 1:
        return _parse_lines([(line_number, cells[0]) for line_number, cells in rows], file)
    # The header precedes the first row with an index, and may follow title rows.
    start = next((index for index, row in enumerate(rows) if any(map(parse_integer, row.cells))), 1)
    start = next(
        (index + 1 for index, row in enumerate(rows[:start]) if _is_header(row.cells)), min(start, 1)
    )
    header = rows[start - 1].cells if start else []
    body = rows[start:]
    columns = to_columns(body, column_count, file)
    integers = [list(map(parse_integer, cells)) for cells in columns]
    integer_columns = [column for column, cells in enumerate(integers) if 2 * cells.count(None) < len(cells)]
    text_columns = [column for column in range(column_count) if column not in integer_columns]
    name_columns = [column for column in find_columns(header, _NAME_COLUMNS) if column in text_columns]
    if not text_columns or not (integer_columns or name_columns):
        return None
    name_columns = name_columns or text_columns
    index_columns = [column for column in find_columns(header, _INDEX_COLUMNS) if column in integer_columns]
    index_columns = index_columns or integer_columns
    if len(name_columns) != 1 or len(index_columns) > 1:
        raise CowaError(f"{file}: of the columns {', '.join(rows[0].cells)}, name one 'name' and one 'index'")
    names = columns[name_columns[0]]
    if "" in names:
        raise CowaError(f"{file}:{body[names.index('')].line_number}: this class has no name")
    if not index_columns:
        return names
    entries = []
    for row, index, name in zip(body, integers[index_columns[0]], names, strict=True):
        if index is None:
            raise CowaError(f"{file}:{row.line_number}: {name!r} has no integer index")
        entries.append(_ClassEntry(f"{file}:{row.line_number}", int(index), name))
    return _sort_by_index(entries, file)


def _is_header(words: Sequence[str]) -> bool:
    return bool(find_columns(words, _NAME_COLUMNS | _INDEX_COLUMNS))


def _parse_lines(lines: Sequence[tuple[int | str, str]], file: Path) -> list[str]:
    for line_number, line in lines:
        limits.check_limit(len(line), _MAX_LINE_LENGTH, f"{file}:{line_number}", "characters")
    lines = [(line_number, line) for line_number, line in lines if not line.startswith("# ")]
    candidates: list[list[str]] = []
    errors = []
    for patterns in (_SEPARATOR_PATTERNS, _WHITESPACE_PATTERNS):
        for pattern in patterns:
            try:
                candidates += filter(None, [_parse_indexed_lines(pattern, lines, file)])
            except CowaError as error:
                errors.append(error)
        if len(candidates) > 1 and candidates[0] != candidates[1]:
            raise CowaError(f"{file}: the number at either end of a line could be the index; use JSON")
        if candidates:
            return candidates[0]
        if errors:
            raise errors[0]
    return [line for _, line in lines]


def _parse_indexed_lines(
    pattern: str, lines: Sequence[tuple[int | str, str]], file: Path
) -> list[str] | None:
    """Return the names in index order, if at least half of `lines` match `pattern`."""
    matches = [re.fullmatch(pattern, line) for _, line in lines]
    entries = [
        _ClassEntry(f"{file}:{line_number}", int(match["index"]), _strip_quotes(match["name"]))
        for (line_number, _), match in zip(lines, matches, strict=True)
        if match
    ]
    # A space is weaker evidence than a separator, so exactly half of the lines is not enough.
    is_whitespace = pattern in _WHITESPACE_PATTERNS
    if 2 * len(entries) < len(lines) or (is_whitespace and 2 * len(entries) == len(lines)):
        return None
    # A number after a space belongs to the name in `grade 1`, `grade 2`; `1 star`, `2 stars`; `Boeing 737`.
    has_duplicates = len({entry.name.removesuffix("s") for entry in entries}) < 0.9 * len(entries)
    if is_whitespace and (has_duplicates or min(entry.class_index for entry in entries) > 9):
        return None
    has_header = _is_header(re.split(r"[\s,;:]+", lines[0][1]))
    if has_header and not matches[0] and len(re.findall("[,;\t]", lines[0][1])) > 1:
        raise CowaError(f"{file} has more than a name and an index on each line; save it as a .csv file")
    for index, ((line_number, line), match) in enumerate(zip(lines, matches, strict=True)):
        if not match and (index > 0 or not has_header):
            raise CowaError(
                f"{file}:{line_number}: {line!r} has no index, but other lines have one. "
                "Add it; or, if the numbers belong to the names, give the names as a JSON list"
            )
    names = _sort_by_index(entries, file)
    is_one_based = all(entry.class_index for entry in entries)
    if is_whitespace and is_one_based and not has_header and len(names) < _MIN_UNAMBIGUOUS_COUNT:
        raise CowaError(
            f"{file}: the number in {lines[0][1]!r} may be an index or part of the name; "
            "write an index with a colon, as in '1: cat', or give the names as a JSON list"
        )
    return names


def _strip_quotes(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name.strip())
    return quoted[2] if quoted else name.strip()
