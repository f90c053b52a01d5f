"""Tests for class prior files."""

import pytest

from cowa_plugin import CowaError
from cowa_plugin.data.parsers.class_prior import read_class_prior

CLASSES = ["ant", "honey bee", "cat", "-1"]


def write_and_read_class_prior(tmp_path, text, classes=CLASSES):
    (tmp_path / "shares.csv").write_bytes(text.encode())
    return read_class_prior(tmp_path / "shares.csv", classes)


@pytest.mark.parametrize(
    ("text", "expected_ant", "expected_bee"),
    [
        ("ant 30\nhoney bee 10", 30, 10),
        ("class share\nHoney_Bee: 0.25\nant: .75\n", 0.75, 0.25),
        ("ant,30\nhoney bee,10\ncat,0", 30, 10),
        ("ant, 30\nhoney bee, 10", 30, 10),
        ("\ufeffClass,Share\r\nant,75%\r\n\r\nhoney bee,25 %\r\n,\r\n", 0.75, 0.25),
        ("Survey\n\nKlasse;Anteil\nant;1.200,5\nhoney bee;0,25", 1200.5, 0.25),
        ("ant;0,75\nhoney bee;0,25", 0.75, 0.25),
        ('class,count\nant,"1,200"\nhoney bee,30', 1200, 30),
        ("count\tclass\tnote\n1\u00a0200\tant\tmany\n3e1\thoney bee\tfew", 1200, 30),
        (",label,count\n0,ant,30\n1,honey bee,10", 30, 10),
        ('{"honey bee": 10, "ant": 30.5}', 30.5, 10),
    ],
)
def test_class_prior_accepts_common_formats(tmp_path, text, expected_ant, expected_bee):
    assert write_and_read_class_prior(tmp_path, text) == [expected_ant, expected_bee, 0, 0]


def test_class_prior_accepts_numeric_class_names(tmp_path):
    assert write_and_read_class_prior(tmp_path, "digit,count\n2,1\n0,2", list("012")) == [2, 0, 1]
    assert write_and_read_class_prior(tmp_path, "'-1,5") == [0, 0, 0, 5]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("antt,3\ncat,1", ":1: unknown class 'antt'; did you mean ant"),
        ("ant,3\ncat,1\nAnt,2", r":3: 'Ant' already has a value, at .*:1"),
        ('{"ant": 3,\n"cat": 1,\n"ant": 2}', r":3: 'ant' already has a value, at .*:1"),
        ("ant 3\ncat -1", ":2: the value of 'cat' .* got '-1'"),
        ("ant n/a\ncat 1\nhoney bee 1", ":1: the value of 'ant' .* got 'n/a'"),
        ("ant,\ncat,1", ":1: the value of 'ant' .* got ''"),
        ("ant,3\ncat,nan", ":2: the value of 'cat' .* got 'nan'"),
        ("ant,30%\ncat,70", ":2: 70 has no % sign"),
        ("ant;1.200\ncat;70", ":1: 1.200 may have a thousands or a decimal separator"),
        ("ant;0,5\ncat;0.5", ":2: the value of 'cat' .* got '0.5'"),
        ("class,share\nant,0,5\ncat,1", ":2: this row has more cells"),
        ("class,may,june\nant,1,2", "several of the columns class, may, june"),
        ("class,share\nant,0", "no class a value above 0"),
        ('{"ant": 3,}', ":1: this is not valid JSON"),
    ],
)
def test_class_prior_error_reports_line_number(tmp_path, text, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        write_and_read_class_prior(tmp_path, text)
