"""Tests that every class can be written to a label table and read back."""

from pathlib import Path

from cowa_plugin.data.parsers.user_labels import list_label_texts, read_user_labels
from cowa_plugin.files import write_csv

LITERAL_NAMES = ["cat", "Cat", "=1+1", "-1", "007", "[0, 10]", 'a, "b"; c', "e\u0301", "unknown", "a.png"]
AMBIGUOUS_NAMES = ["crane", "crane", "N/A", "null", "1.0", " a", "a\nb", '["a"]', '{"a": 1}', "#REF!", ""]


def test_label_texts_round_trip_through_table(tmp_path):
    classes = [*LITERAL_NAMES, *AMBIGUOUS_NAMES]
    texts = list_label_texts(classes)
    assert texts[: len(LITERAL_NAMES) + 1] == [*LITERAL_NAMES, "crane (output 10)"]
    for label, text in enumerate(texts):
        write_csv(tmp_path / "labels.csv", ["path", "label"], [["0.png", text]])
        assert read_user_labels([tmp_path / "labels.csv"], [Path("0.png")], classes, False) == {0: label}
