import json
import pprint
from pathlib import Path

import pytest

from sartor import InputError
from sartor.tools.data import array_files, labels

NAMES = ["tench, Tinca tinca", "café [b]", "3 wheeler", "hen"]
LINES = "\n".join(NAMES) + "\n"
BY_NUMBER = dict(reversed(list(enumerate(NAMES))))


def numbered(pattern, start=0):
    return "\n".join(pattern.format(*each) for each in enumerate(NAMES, start))


def read(content, classes):
    Path("labels").write_bytes(content if isinstance(content, bytes) else content.encode())
    return labels.read(labels.LabelFile("labels", array_files.read_bytes(Path("labels"))), classes)


FORMS = {
    "plain": LINES,
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "bom": LINES.encode("utf-8-sig"),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": "\n" + LINES.replace("\n", " \n\n"),
    "number and space": numbered("{}  {}"),
    "number and colon": numbered("{}:{}"),
    "numbered from 1": numbered("{}. {}", 1),
    "background": "background\n" + LINES,
    "numbered background": "0\t__background__\n" + numbered("{}\t{}", 1),
    "csv": numbered('{},"{}"'),
    "csv, all quoted": numbered('"{}";"{}"'),
    "csv with headings": "index,name\n" + numbered('{},"{}"'),
    "csv of more columns": "index,mid,display_name,note\n" + numbered('{},m1,"{}",seen'),
    "csv of one column": LINES.replace(NAMES[0], f'"{NAMES[0]}"'),
    "python dict": pprint.pformat(BY_NUMBER, width=40),
    "python list": repr(NAMES),
    "json list": json.dumps(NAMES),
    "json dict": json.dumps(BY_NUMBER),
    "json in utf-16": json.dumps(NAMES, ensure_ascii=False).encode("utf-16"),
    "json by name": json.dumps({name: number for number, name in BY_NUMBER.items()}),
    "config.json": json.dumps({"depths": [2], "id2label": BY_NUMBER}, indent=2),
    "keras": json.dumps({number: ["n01", name] for number, name in BY_NUMBER.items()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_names(form):
    assert read(FORMS[form], 4).names == NAMES
    assert read(FORMS[form], 5).names[1:] == NAMES


def test_an_assumed_background_class_is_reported():
    assert read(LINES, 4).remark == ""
    assert "class 0 is taken for the background" in read(LINES, 5).remark


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("0\n1\n2\n", ["0", "1", "2"]),
        ("20 mph\n30 mph\n", ["20 mph", "30 mph"]),
        ("1 euro\n2 euro\n", ["1 euro", "2 euro"]),
        ("none\n1 cat\n2 dogs\n", ["none", "1 cat", "2 dogs"]),
        ("0 a\n1\n2 c\n", ["a", "", "c"]),
        ('"\n{\n"a"b\n', ['"', "{", '"a"b']),
        ("[PAD]\n[UNK]\n", ["[PAD]", "[UNK]"]),
        ("0 person\n3 car\n", ["person", "", "", "car"]),
        ("person\n\n\ncar\n", ["person", "", "", "car"]),
        ("person\n\ncar\n", ["person", "", "car"]),
        ("1 cat\n2 dog\n", ["cat", "dog"]),
        ("2 fox\n0 cat\n1 dog\n", ["cat", "dog", "fox"]),
        ("2: fox\n1: cat\n", ["cat", "fox"]),
        ("0: 1 star\n1: 2 stars\n", ["1 star", "2 stars"]),
        ("0 a\n1 ???\n2 ???\n3 b\n", ["a", "???", "???", "b"]),
        ("id;name;;\n0;cat;;\n;;;\n1;dog;;\n;;;\n", ["cat", "dog"]),
        ("id,name\n0,20 mph\n1,30 mph\n", ["20 mph", "30 mph"]),
        ("id,name\n1,person\n3,car\n", ["", "person", "", "car"]),
        ('{"1": 0, "10": 1, "2": 2}', ["1", "10", "2"]),
        ('{"1": 20, "0": 10}', ["10", "20"]),
        ('{"0": 0, "1": 1}', ["0", "1"]),
        ("{0: 1, 1: 2, 2: 0}", ["1", "2", "0"]),
        ("[5, 10]", ["5", "10"]),
    ],
)
def test_names_keep_their_class(content, names):
    assert read(content, len(names)).names == names


@pytest.mark.parametrize(
    "names",
    [
        ["0 doors", "1 door", "2 doors"],
        ["1.5 V", "2.4 V", "3.3 V"],
        ["0.25", "1.75"],
        ["3 seater", "1 rider", "2 seater"],
        ["4:3", "16:9", "1:1"],
        ["1 way", "2) other"],
        ["[0, 10)", "[10, 20)"],
        [",", ";", "0 a"],
    ],
    ids="|".join,
)
def test_names_that_begin_with_numbers_stay_whole_and_in_order(names):
    assert read("\n".join(names), len(names)).names == names


def test_a_dash_after_the_number_is_no_part_of_the_name():
    assert read("0 - cat\n1 - 2 wheeler\n2 - t-shirt", 3).names == ["cat", "2 wheeler", "t-shirt"]
    assert read("0 - 9\n10 - 19\n20 - 29", 3).names == ["0 - 9", "10 - 19", "20 - 29"]


def test_numbers_stay_in_names_after_a_background_class():
    assert read("20 mph\n50 km\n", 3).names == ["background", "20 mph", "50 km"]
    assert read("car\n2 wheeler\n", 3).names == ["background", "car", "2 wheeler"]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("1 room\n2 rooms\n3 or more", 1),
        ("2 wheeler\n1 walker\n3 seater", 1),
        ("0,5 mm\n1,0 mm\n2,5 mm", 1),
        ("0 - 5\n1 - 10\n2 - 20", 1),
        ("other\n0 cat\n1 dog", 2),
    ],
)
def test_an_ambiguous_file_is_refused_unless_tflite_defines_it(content, line):
    with pytest.raises(InputError, match=f"labels, line {line}: .* JSON list"):
        read(content, 3)
    embedded = labels.LabelFile("labels", content.encode(), is_embedded=True)
    assert labels.read(embedded, 3).names == content.split("\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a\nb\n", "2 labels, and the model has 4 classes"),
        ("name\n" + LINES, "the first label is 'name'"),
        ("0 a\n9 b\n", "names class 9"),
        ('["a", "b"', "not valid JSON"),
        ("{0: 'a', 1: b}", "not valid Python"),
        ('{"depths": [2]}', "id2label"),
        ('{"a": 0, "b": 1, "c": 1}', "class 1 two names"),
        ('{"0": 1, "1": 2, "2": 3, "3": 0}', "either may be the names"),
        ('["a", null]', "has null"),
        (LINES.encode("cp1252"), "not text in UTF-8"),
        ("", "is empty"),
        ("\n", "0 labels"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content, 4)
