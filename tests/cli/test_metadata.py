"""The scaling and the labels that a TFLite file brings with it."""

import io
import os
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from PIL import Image

from tests.frontends.tflite.writer import Writer

REFERENCE = ("--backends", "reference")


def table(builder, fields):
    """By number. An int is a byte, a dict a table, and a list a vector of tables."""

    def offset(value):
        if isinstance(value, dict):
            return table(builder, value)
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, tuple):
            return builder.CreateNumpyVector(np.float32(value))
        items = [offset(each) for each in value]
        builder.StartVector(4, len(items), 4)
        for each in reversed(items):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()

    offsets = {number: offset(value) for number, value in fields.items() if type(value) is not int}
    builder.StartObject(8)
    for number, value in fields.items():
        if number in offsets:
            builder.PrependUOffsetTRelativeSlot(number, offsets[number], 0)
        else:
            builder.PrependInt8Slot(number, value, 0)
    return builder.EndObject()


def write(shape, labels="red\ngreen\nblue\n", kind=2, mean=(0, 10, 0), std=(2,), name="names"):
    """A model that reshapes a picture of 2 by 2, or the start of it, and such a picture."""
    builder = flatbuffers.Builder()
    source = {4: [{0: 3, 1: {}}, {0: 1, 1: {0: mean, 1: std}}]}
    target = {6: [{0: "readme", 2: 1}, {0: name, 2: kind}]}
    builder.Finish(table(builder, {3: [{2: [source], 3: [target]}]}), b"M001")
    writer = Writer()
    operands = [writer.input("x", (1, 2, 2, 3)), *map(writer.constant, np.int32([[0] * 4, shape]))]
    outputs = writer.operator("SLICE", operands, [np.float32])
    writer.buffers.append(bytes(builder.Output()))
    file = io.BytesIO(writer.finish(outputs, metadata={"TFLITE_METADATA": len(writer.buffers) - 1}))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("names", labels)
    Path("m.tflite").write_bytes(file.getvalue())
    pixels = np.uint8([[[4, 14, 0], [0, 90, 0]], [[0, 90, 0], [0, 0, 90]]])
    Image.fromarray(pixels).save("p.png")
    return "run", "m.tflite", "p.png", *REFERENCE


ROW, MAP = (1, 1, 1, 3), (1, 2, 2, 3)


def rows(outcome):
    assert outcome.status == 0
    return [line.split() for line in outcome.out.splitlines()]


def test_they_are_used_and_named(sartor):
    done = sartor(*write(ROW, mean=(0, 2, 0)), "--top", 1)
    assert "(pixel - 0,2,0) / 2 (from the model's metadata;" in done.out
    assert "values 2 6 0" in done.out
    assert "names in the model's metadata" in done.out
    assert rows(done)[-1] == ["1", "6.0000", "98.0%", "green"]


def test_a_small_std_still_counts_pixels_to_255(sartor):
    assert "values 8 28 0" in sartor(*write(ROW, mean=(0,), std=(0.5,))).out


def test_flags_come_first(sartor):
    Path("own.txt").write_text("a\nb\nc\n")
    done = sartor(*write(ROW), "--std", 1, "--labels", "own.txt", "--top", 1)
    assert "values 4 14 0" in done.out
    assert "metadata" not in done.out
    assert rows(done)[-1][-1] == "b"


def test_a_map_of_scores_shows_each_class_s_area(sartor):
    shown = rows(sartor(*write(MAP)))[-3:]
    assert shown == [["1", "50.0%", "green"], ["0", "25.0%", "red"], ["2", "25.0%", "blue"]]
    assert rows(sartor(*write((1, 2, 2, 1), "red")))[-1] == ["0", "25.0%", "red"]


def test_its_labels_keep_the_numbers_that_they_begin_with(sartor):
    done = sartor(*write(ROW, "1 walker\n2 seater\n3 wheeler\n"), "--json")
    names = {row["class"]: row["label"] for row in done.json["classes"][0]["items"][0]}
    assert names == {0: "1 walker", 1: "2 seater", 2: "3 wheeler"}


def test_a_model_from_a_pipe_keeps_its_metadata(sartor):
    command, model, *rest = write(ROW)
    reader, writer = os.pipe()
    os.write(writer, Path(model).read_bytes())
    os.close(writer)
    piped = sartor(command, f"/dev/fd/{reader}", *rest, "--json").json
    os.close(reader)
    direct = sartor(command, model, *rest, "--json").json
    assert (piped["outputs"], piped["classes"]) == (direct["outputs"], direct["classes"])


def test_numbers_of_classes_get_their_names(sartor):
    shown = rows(sartor(*write(ROW, "[b]a\n\nc\n", kind=3, mean=(0,))))[-3:]
    assert shown == [["0", "2", "c"], ["1", "7"], ["2", "0", "[b]a"]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"name": "absent"}, "absent"),
        ({"std": (0,)}, "cannot be scaled"),
        ({"labels": "one"}, "has 1 labels, and the model has 3 classes"),
        ({"labels": b"\xff\xff\xff"}, "not text"),
    ],
)
def test_damage_is_a_warning(sartor, damage, cause):
    done = sartor(*write(ROW, **damage))
    assert (done.status, done.err.startswith("warning"), cause in done.err) == (0, True, True)


def test_a_published_classifier_needs_no_flags(sartor, corpus):
    model, photo = corpus / "models/mobilenet_v2_224_int8.tflite", corpus / "photos/parrot.jpg"
    assert rows(sartor("run", model, photo, "--top", 1))[-1][-1] == "macaw"
