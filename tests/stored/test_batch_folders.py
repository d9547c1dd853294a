"""A folder that the first release's `sartor batch` wrote. Every release must go on with it."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.cli.conftest import sartor  # noqa: F401
from tests.frontends.serialized.helpers import FIRST_VERSION

COMMAND = ("batch", "dense.onnx", "inputs", "-o", "results", "--labels", "labels.txt", "--top", 2)
MODIFIED_NS = 10**18  # of each input when the batch ran; git keeps no times


@pytest.fixture
def results(tmp_path, monkeypatch):
    """A copy, with the inputs' times and their folder's path as the batch would know them here."""
    shutil.copytree(FIRST_VERSION / "batch", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for each in (tmp_path / "inputs").rglob("*.npy"):
        os.utime(each, ns=(MODIFIED_NS, MODIFIED_NS))
    settings = tmp_path / "results/batch.json"
    here = json.dumps(str((tmp_path / "inputs").resolve()))
    settings.write_text(settings.read_text().replace('"/models/inputs"', here))
    return tmp_path / "results"


def test_it_goes_on_where_it_stopped(results, sartor):  # noqa: F811
    earlier = {each: each.read_bytes() for each in results.rglob("*.npz")}
    rows = [row for row in (results / "results.csv").read_text().splitlines() if "wrong" not in row]
    np.save("inputs/wrong.npy", np.float32([[0, 1]]))

    report = sartor(*COMMAND, "--json").json

    assert (report["done"], report["skipped"], report["failed"]) == (1, 2, [])
    assert {each: each.read_bytes() for each in earlier} == earlier
    assert (results / "results.csv").read_text().splitlines()[: len(rows)] == rows
    assert np.load(results / "outputs/wrong.npy.npz")["y"].tolist() == [[4, 5, 6]]


def test_it_goes_on_after_a_kill_between_a_result_and_its_line(results, sartor):  # noqa: F811
    journal = results / "results.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])

    report = sartor(*COMMAND, "--json").json

    assert (report["done"], report["skipped"]) == (1, 1)


def test_a_users_file_in_it_is_not_taken_for_a_result(results, sartor):  # noqa: F811
    np.savez(results / "outputs/wrong.npy.npz", mine=[1])

    assert sartor(*COMMAND, "--overwrite").is_refusal("wrong.npy.npz is in the way")
    assert np.load(results / "outputs/wrong.npy.npz")["mine"] == 1


def test_its_results_can_be_overwritten(results, sartor):  # noqa: F811
    shutil.rmtree("inputs/more")

    report = sartor(*COMMAND, "--overwrite", "--json").json

    assert (report["done"], report["skipped"]) == (1, 0)
    assert [each.name for each in results.rglob("*.npz")] == ["first.npy.npz"]
