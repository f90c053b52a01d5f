"""Convert the JSON and XML exports of Label Studio, FiftyOne and CVAT, and JSON Lines, to table rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from cowa_plugin.data.parsers.text import Row, parse_json, split_numbered_lines
from cowa_plugin.errors import CowaError

EXPORT_SUFFIXES = (".json", ".jsonl", ".xml")
EXPORT_FILENAME_PATTERN = re.compile(r"labels\.json|annotations\.xml|metadata\.jsonl|project-\d+-at-.*\.json")
"""The default file names of FiftyOne, CVAT, Hugging Face and Label Studio."""
LABEL_STUDIO_COLUMNS = {"annotationid", "annotator", "agreement", "createdat", "updatedat", "leadtime"}
_EXPORT_START_PATTERN = re.compile(r'\s*(\{\s*"|\[\s*[{"\[]|<[?!]?\w)')
_UNSUPPORTED_SUFFIXES = (".yaml", ".yml", ".toml", ".ini")
_LOCAL_FILE_PATTERN = re.compile(r"(?:https?://[^/]+)?/data/local-files/?\?d=(.+)")

_Record = tuple[int | str, dict[str, Any]]
"""The position in the file, and the values by column name."""


def is_export(text: str, file: Path) -> bool:
    """Return whether `file` is JSON or XML. Raises a `CowaError` for another structured format."""
    if file.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise CowaError(
            f"{file}: {file.suffix[1:].upper()} is not read as labels; use CSV, JSON or CVAT's XML"
        )
    return file.suffix.lower() in EXPORT_SUFFIXES or bool(_EXPORT_START_PATTERN.match(text))


def parse_export(text: str, file: Path) -> tuple[list[str], list[Row]]:
    """Return a header, and a row for each image. A cell with a list of choices is encoded as JSON."""
    is_xml = text.lstrip().startswith("<") or file.suffix.lower() == ".xml"
    try:
        records = list(_iter_cvat_records(text, file) if is_xml else _iter_json_records(text, file))
        header = list(dict.fromkeys(key for _, record in records[:1000] for key in record))
        # A tool omits the label of an image that has none, so its first occurrence may be late.
        header += {key for _, record in records for key in record if key in ("label", "choice")} - {*header}
        rows = [Row(position, [_to_cell(record.get(key)) for key in header]) for position, record in records]
    except AttributeError, LookupError, TypeError:
        rows = []
    if not rows:
        expected = "XML export of CVAT for images" if is_xml else "JSON export of Label Studio or FiftyOne"
        raise CowaError(f"{file} is not a classification {expected}; save a CSV file with `path,label` rows")
    return header, rows


def _to_cell(value: object) -> str:
    if isinstance(value, list):
        value = [str(item) if isinstance(item, int) else item for item in value]
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def _iter_cvat_records(text: str, file: Path) -> Iterator[_Record]:
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise CowaError(f"{file} is not valid XML ({error})") from None
    if root.tag == "annotations" and root.find("image/tag") is not None:
        for number, image in enumerate(root.iterfind("image"), 1):
            labels = [tag.attrib["label"] for tag in image.iterfind("tag")]
            yield f"image {number}", {"path": image.attrib["name"], "label": labels}


def _iter_json_records(text: str, file: Path) -> Iterator[_Record]:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) is not value and values[key] != value:
                raise CowaError(f"{file}: the JSON key {key!r} has two different values")
        return values

    if file.suffix.lower() == ".jsonl":
        for number, line in split_numbered_lines(text):
            yield number, parse_json(line, file, build_object, number)
        return
    content = parse_json(text, file, build_object)
    if isinstance(content, list):
        for number, task in enumerate(content, 1):
            yield f"record {number}", _parse_label_studio_task(task) if "annotations" in task else task
        return
    classes = list(map(str, content.get("classes") or ()))
    name_by_index = {str(index): name for index, name in enumerate(classes)}
    class_names = set(classes)

    def get_class_name(choice: Any) -> str:
        label = choice["label"] if isinstance(choice, dict) else choice
        is_name = not classes or (isinstance(label, str) and (label in class_names or not label.isdigit()))
        return str(label) if is_name else name_by_index[str(label).removesuffix(".0")]

    for number, (name, value) in enumerate(content["labels"].items(), 1):
        choices = [] if value is None else value if isinstance(value, list) else [value]
        yield f"record {number}", {"path": name, "label": list(map(get_class_name, choices))}


def _parse_label_studio_task(task: dict[str, Any]) -> dict[str, Any]:
    """Collect the choices of all annotators. Skipped annotations and a model's predictions are ignored."""
    labels = [
        choice
        for annotation in task["annotations"]
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        for choice in result["value"].get("choices", ())
    ]
    return {key: value for key, value in task["data"].items() if key not in ("label", "class")} | {
        "label": labels
    }


def parse_choices(cell: str) -> list[str] | None:
    """Return the distinct labels in a cell such as `{"choices": ["cat"]}`, or `None` for other JSON."""
    if not re.match(r"""\{\s*"|\[\s*[]"'{]""", cell):  # A name such as `[0, 10]` stays text.
        return [cell]
    try:
        value = json.loads(cell.replace("'", '"') if cell.startswith("['") else cell)
    except RecursionError, ValueError:
        return None
    choices = value.get("choices") if isinstance(value, dict) else value
    if isinstance(choices, list) and all(isinstance(choice, str | int) for choice in choices):
        return list(dict.fromkeys(map(str, choices)))
    return None


def decode_local_file_url(path: str) -> str:
    """Return the file path in a Label Studio local-storage URL, or else `path`."""
    match = _LOCAL_FILE_PATTERN.fullmatch(path)
    return unquote(match[1]) if match else path
