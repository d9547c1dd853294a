import numpy as np

from benchmarks import engines, layers

ARGUMENTS = ["prelu", "nhwc", "float32", "--rounds", "1"]


def test_a_layer_gets_a_row_with_every_engine(capsys):
    assert layers.main(ARGUMENTS) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| PReLU"))
    assert [float(cell) > 0 for cell in row.split("|")[2:-1]] == [True] * 4


def test_a_wrong_result_is_not_timed(capsys, monkeypatch):
    zeros = np.zeros(layers.SHAPES["NHWC"], np.float32)
    monkeypatch.setattr(engines.Sartor, "__call__", lambda self: [zeros])
    assert layers.main(ARGUMENTS) == 1
    out = capsys.readouterr().out
    assert "not measured: it differs from LiteRT and ONNX Runtime" in out
    assert "| PReLU" not in out
