"""The summary tables of `cowa adapt`."""

from typing import NamedTuple

from cowa_plugin.records.adaptation import Adaptation
from cowa_plugin.report.formats import Table, format_skipped_images
from cowa_plugin.report.verdict import describe_verdict
from cowa_plugin.settings import SETTINGS

MAX_CLASS_COUNT = 70
MAX_IMAGE_COUNT = 10
MAX_CHANGE_COUNT = 12


class AdaptationTables(NamedTuple):
    class_counts: Table
    low_confidence: Table
    changes: Table
    overview: Table
    verdict: Table


def build_adaptation_tables(adaptation: Adaptation) -> AdaptationTables:
    counts = sorted(adaptation.per_class.items(), key=lambda item: -item[1][1])
    image_rows = [
        [image["path"], image["label"], f"{image['confidence']:.2f}"] for image in adaptation.least_confident
    ]
    change_rows = [[change["before"], change["after"], str(change["count"])] for change in adaptation.changes]
    conclusion, *evidence = describe_verdict(adaptation)
    return AdaptationTables(
        Table(
            "Images per class",
            ["class", "before", "after"],
            [[name, *map(str, pair)] for name, pair in counts[:MAX_CLASS_COUNT]],
            _describe_omitted_rows(len(counts) - MAX_CLASS_COUNT, "smaller classes"),
        ),
        Table(
            "Least confident images",
            ["path", "label", "confidence"],
            image_rows[:MAX_IMAGE_COUNT],
            _describe_omitted_rows(adaptation.count - MAX_IMAGE_COUNT, "other images", "predictions.csv"),
            text_column_count=2,
        ),
        Table(
            "Changes, by pair of classes" if change_rows else "",
            ["before", "after", "images"],
            change_rows[:MAX_CHANGE_COUNT],
            _describe_omitted_rows(len(change_rows) - MAX_CHANGE_COUNT, "less frequent pairs"),
            text_column_count=2,
        ),
        _build_overview_table(adaptation),
        Table(conclusion, [], [], evidence),
    )


def _describe_omitted_rows(row_count: int, description: str, filename: str = "adaptation.json") -> list[str]:
    return [f"{filename} also lists {row_count} {description}"] if row_count > 0 else []


def _build_overview_table(adaptation: Adaptation) -> Table:
    def format_count(count: int) -> str:
        return f"{count} ({100 * count / adaptation.count:.1f}%)"

    rows = [["images", str(adaptation.count)], ["predictions changed", format_count(adaptation.changed)]]
    notes = list(adaptation.notes)
    if SETTINGS[adaptation.setting].partial:
        rows.append(["classes dropped", f"{len(adaptation.dropped)} of {len(adaptation.per_class)}"])
    if SETTINGS[adaptation.setting].open:
        rows.append(["unknown", format_count(adaptation.unknown)])
    elif adaptation.groups:
        notes.append(
            f"A cluster of {adaptation.groups[0]['count']} images matches none of the classes. "
            "cowa report shows it, and --setting oda predicts unknown for such images."
        )
    if adaptation.guides:
        rows.append(["teacher models", ", ".join(adaptation.guides)])
    if adaptation.answers:
        rows.append(["user-labeled images", str(adaptation.answers)])
    if adaptation.accuracy:
        rows.append(["accuracy on the target labels", "{:.1f}% → {:.1f}%".format(*adaptation.accuracy)])
    if adaptation.dropped:
        omitted_count = len(adaptation.dropped) - MAX_CLASS_COUNT
        suffix = f", and {omitted_count} more in adaptation.json" if omitted_count > 0 else ""
        notes.append(f"dropped: {', '.join(adaptation.dropped[:MAX_CLASS_COUNT])}{suffix}")
    title = (
        f"{adaptation.model} adapted to {adaptation.images}: "
        f"{adaptation.method}, {adaptation.setting}, preset {adaptation.preset}"
    )
    return Table(title, ["outcome", "value"], rows, [*notes, *format_skipped_images(adaptation.skipped)])
