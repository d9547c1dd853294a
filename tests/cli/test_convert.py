import json
from pathlib import Path

from tests.cli import test_metadata


def test_a_converted_model_keeps_its_scaling_and_labels(sartor):
    _, model, *rest = test_metadata.write(test_metadata.ROW, mean=(0, 2, 0))
    assert sartor("convert", model).out.startswith("Saved to m.sartor")
    Path(model).unlink()
    done = sartor("run", "m.sartor", *rest, "--top", 1)
    assert test_metadata.rows(done)[-1] == ["1", "6.0000", "98.0%", "green"]


def test_json_names_the_file(sartor, write_model):
    report = json.loads(sartor("convert", write_model([2]), "-o", "other", "--json").out)
    assert report == {"file": "other", "bytes": Path("other").stat().st_size}


def test_a_refusal_leaves_the_files_as_they_are(sartor, write_model):
    model = write_model([2])
    before = Path(model).read_bytes()
    assert sartor("convert", model, "-o", f"./{model}").is_refusal("it is the model itself")
    assert Path(model).read_bytes() == before
    assert sartor("convert", model).status == 0
    before = Path("m.sartor").read_bytes()
    assert sartor("convert", "m.sartor", "-o", "again").is_refusal("a .sartor file already")
    assert sartor("convert", write_model([2], "StringNormalizer")).is_refusal("StringNormalizer")
    assert Path("m.sartor").read_bytes() == before
