import json


def test_the_cache_is_shown_and_cleared(sartor, write_model, write_array, tmp_path, monkeypatch):
    assert "turned the cache off" in sartor("cache").out
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path))
    assert sartor("run", write_model([2], "Relu"), write_array("x.npy", [1, 2])).status == 0
    report = json.loads(sartor("cache", "--json").out)
    assert report["folder"] == str(tmp_path)
    assert report["bytes"] >= report["kinds"]["program"]["bytes"] > 0
    assert "program" in sartor("cache").out
    assert json.loads(sartor("cache", "--clear", "--json").out)["kinds"] == {}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "x.npy"]
