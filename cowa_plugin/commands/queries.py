"""Write the active-learning queries of `cowa adapt`, and build the labeling page."""

import base64
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cowa_plugin.commands.previews import encode_preview
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.embeddings import Embeddings
from cowa_plugin.data.formats import suppress_size_warnings
from cowa_plugin.data.parsers.user_labels import list_label_texts
from cowa_plugin.data.threads import map_in_threads
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import escape_control_characters
from cowa_plugin.files import encode_cell, write_csv, write_text
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.models.classifier import Prediction
from cowa_plugin.pseudo_labels import queries
from cowa_plugin.records.adaptation import Adaptation, Query
from cowa_plugin.records.queries import QUERY_PAGE_FILENAME, QuerySet, get_labeling_directory
from cowa_plugin.report.templates import render_template
from cowa_plugin.report.verdict import count_missing_labels, describe_verdict
from cowa_plugin.scoring import UNKNOWN_NAME
from cowa_plugin.settings import SETTINGS

QUERY_TABLE_FILENAME = "questions.csv"
CANDIDATE_COUNT = 5
EMBEDDED_IMAGE_SIZE = 768
MAX_EARLIER_LABEL_COUNT = 100  # The number of labels from `--labels` that the page offers for correction.


def build_queries(indices: Sequence[int], before: Prediction, after: Prediction) -> list[Query]:
    """Rank candidate classes with both models, since adaptation may have dropped the correct class."""
    assert before.logits is not None and after.logits is not None
    scores = before.logits[indices].softmax(1) + 2 * after.logits[indices].softmax(1)
    candidates = scores.topk(min(CANDIDATE_COUNT, scores.shape[1])).indices.tolist()
    return [Query(row=index, likely=labels) for index, labels in zip(indices, candidates, strict=True)]


def write_queries(
    directory: Path,
    adaptation: Adaptation,
    domain: Domain,
    classes: Sequence[str],
    user_labels: Mapping[int, int],
    preprocessing: Preprocessing,
    argv: Sequence[str],
) -> None:
    """Write `questions.json`, `questions.html` and, unless it exists and may have labels, `questions.csv`."""
    paths = list(map(str, domain.images))
    is_open_set = SETTINGS[adaptation.setting].open
    is_labeled = torch.zeros(len(paths), dtype=torch.bool)
    is_labeled[list(user_labels)] = True
    random_indices = queries.get_random_order(len(paths))[: queries.MAX_HOLDOUT_COUNT].tolist()
    is_inside = directory.resolve().is_relative_to(Path.cwd())
    intensity_range = preprocessing.intensity_range
    query_set = QuerySet(
        argv=[
            argument
            for argument, previous in zip(argv, ["", *argv], strict=False)
            if "--out" not in (previous, argument.split("=")[0])
        ],
        working_directory=os.path.relpath(Path.cwd(), directory.resolve()) if is_inside else str(Path.cwd()),
        classes=[*list_label_texts(classes), *([UNKNOWN_NAME] if is_open_set else [])],
        unknown_label=len(classes) if is_open_set else None,
        has_images=not isinstance(domain, Embeddings),
        intensity_range=None if intensity_range is None else list(intensity_range),
        candidates={paths[query["row"]]: query["likely"] for query in adaptation.questions},
        labels={paths[index]: label if label >= 0 else len(classes) for index, label in user_labels.items()},
        random_order=[paths[index] for index in random_indices],
        holdout_count=len(queries.select_holdout_indices(is_labeled)),
    )
    query_set.write(directory)
    if not (directory / QUERY_TABLE_FILENAME).exists():
        rows = (
            (to_path_cell(path, query_set), "", ", ".join(query_set.classes[label] for label in labels))
            for path, labels in query_set.candidates.items()
        )
        write_csv(directory / QUERY_TABLE_FILENAME, ["path", "label", "likely classes"], rows)
    legacy_storage_key = compute_hash(domain.fingerprint, classes, adaptation.questions)
    page = _render_standalone_page(directory, adaptation, query_set, legacy_storage_key)
    write_text(directory / QUERY_PAGE_FILENAME, page)


def _render_standalone_page(
    directory: Path, adaptation: Adaptation, query_set: QuerySet, legacy_storage_key: str
) -> str:
    """Return the page with its images embedded. It saves labels as a download."""
    paths = [*list_earlier_paths(query_set), *query_set.candidates]
    image_ids = list(map(compute_image_id, paths))

    def encode_data_url(path: str) -> str:
        content = encode_image(path, query_set, EMBEDDED_IMAGE_SIZE)
        return "data:image/jpeg;base64," + base64.b64encode(content).decode()

    with suppress_size_warnings(), map_in_threads(encode_data_url, paths) as urls:
        images = dict(zip(image_ids, urls, strict=True))
    labeling_directory = get_labeling_directory(directory)
    # The page appends the hash of the labels, which replaces that of the previous round.
    next_name = re.sub(r"-[0-9a-f]{8}$", "", labeling_directory.resolve().name)
    next_directory = os.path.normpath(labeling_directory / ".." / next_name)
    download = {
        "storageKey": compute_hash(legacy_storage_key, query_set.classes, query_set.labels),
        "legacyStorageKey": legacy_storage_key,
        "images": images,
        "pathCells": {compute_image_id(path): encode_cell(to_path_cell(path, query_set)) for path in paths},
        "classCells": list(map(encode_cell, query_set.classes)),
        "directory": escape_control_characters(str(Path.cwd())),
        "command": _format_command(*query_set.argv, f"--out={next_directory}"),
        "labelCommand": _format_command("label", str(labeling_directory)),
    }
    state = build_page_state(paths, query_set.candidates, query_set.labels, query_set, adaptation)
    return render_labeling_page(query_set, state | {"labels": {}}, download)


def _format_command(*arguments: str) -> str:
    return escape_control_characters(shlex.join(["cowa", *arguments]))


def list_earlier_paths(query_set: QuerySet) -> list[str]:
    return list(query_set.labels)[-MAX_EARLIER_LABEL_COUNT:]


def build_page_state(
    paths: Iterable[str],
    candidates: Mapping[str, list[int]],
    given_labels: Mapping[str, int],
    query_set: QuerySet,
    adaptation: Adaptation,
) -> dict[str, Any]:
    """Return the page's `state` for the images at `paths`. It can override `given_labels`, not clear them."""
    items = [
        {
            "id": compute_image_id(path),
            "path": escape_control_characters(path),
            "candidates": candidates.get(path, []),
            "givenLabel": given_labels.get(path),
        }
        for path in paths
    ]
    required_count: int | None = queries.MIN_HOLDOUT_COUNT
    if adaptation.verdict:
        missing_count = count_missing_labels(adaptation.verdict)
        required_count = query_set.holdout_count + missing_count if missing_count else None
    return {
        "items": items,
        "omittedLabelCount": len(given_labels) - sum(item["givenLabel"] is not None for item in items),
        "randomOrder": [(compute_image_id(path), path in given_labels) for path in query_set.random_order],
        "requiredHoldoutCount": required_count and max(required_count, queries.MIN_HOLDOUT_COUNT),
        "conclusion": describe_verdict(adaptation)[0] if adaptation.verdict else "",
    }


def render_labeling_page(
    query_set: QuerySet, state: Mapping[str, Any], download: Mapping[str, Any] | None = None
) -> str:
    job = {
        "classes": list(map(escape_control_characters, query_set.classes)),
        "unknownLabel": query_set.unknown_label,
        "hasImages": query_set.has_images,
        "minResponseRate": queries.MIN_RESPONSE_RATE,
        "state": state,
        "download": download,
    }
    return render_template(QUERY_PAGE_FILENAME, job=job)


def compute_image_id(path: str) -> str:
    """Return an identifier that is valid in a URL, and that does not change between rounds."""
    return compute_hash(path)


def to_path_cell(path: str, query_set: QuerySet) -> Path | str:
    """Return `path` for `write_csv`, which escapes a file path and an embedding's identifier differently."""
    return Path(path) if query_set.has_images else path


def encode_image(path: str, query_set: QuerySet, max_size: int) -> bytes:
    return encode_preview(Path(path), query_set.intensity_range, max_size) if query_set.has_images else b""
