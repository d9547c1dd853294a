"""What a library computes, held against `load`, through the module that `shared=True` writes."""

import subprocess
import sys

import numpy as np
import pytest

import sartor
from sartor import InputError, Limits, Preprocess, UnsupportedError
from sartor.runtime.execution import variants
from tests.exporter.libraries import exported, onnx_bytes
from tests.frontends.harness import assert_same, floats
from tests.runtime.test_state import summing


def agree(model, folder, *runs, **options):
    library = exported(model, folder, threads=2, **options).Model()
    loaded = sartor.load(model, backends=["reference"], **options)
    for inputs in runs:
        results, expected = library.run(inputs), loaded.run(inputs)
        assert list(results) == list(expected)
        assert_same(results.values(), expected.values())
    return library


def test_it_holds_the_variants_that_broadcasting_needs(tmp_path):
    model = onnx_bytes("g (float[n, 3] a, float[m, 3] b) => (float[k, 3] y) { y = Add(a, b) }")
    sizes = [(5, 5), (1, 7), (7, 1), (1, 1), (0, 1), (0, 0), (300, 300)]
    library = agree(model, tmp_path, *([floats(n, 3), floats(m, 3)] for n, m in sizes))
    with pytest.raises(ValueError, match="n is 5 and m is 4, but the model needs"):
        library.run([floats(5, 3), floats(4, 3)])


def test_any_one_axis_may_be_broadcast_and_the_header_promises_no_more(tmp_path):
    model = onnx_bytes("g (float[a, b] x, float[c, d] y) => (float[?, ?] z) { z = Add(x, y) }")
    pairs = [[floats(3, 4), floats(*shape)] for shape in ((1, 4), (3, 1))]
    agree(model, tmp_path, *pairs, *(each[::-1] for each in pairs))
    header = (tmp_path / "net.h").read_text()
    assert '"z", float32 [?, ?]' in header
    assert "may still be refused" in header


def test_it_holds_a_branch_that_the_shapes_decide(tmp_path):
    model = onnx_bytes("""g (float[n] x) => (float[m] y) <int64[1] bound = {1000}> {
        size = Shape(x)
        is_long = Greater(size, bound)
        y = If(is_long) <then_branch = t () => (float[a] z) { z = Neg(x) },
                         else_branch = e () => (float[b] z) { z = Concat <axis = 0> (x, x) }>
    }""")
    agree(model, tmp_path, *(floats(n) for n in (3, 1000, 1001, 1, 70000)))


def test_it_holds_branches_of_different_ranks_on_data(tmp_path):
    model = onnx_bytes("""g (float[2, 3] x, bool go) => (float y) {
        y = If(go) <then_branch = t () => (float z) { z = ReduceMax <keepdims = 0> (x) },
                    else_branch = e () => (float z) { z = Transpose(x) }>
    }""")
    agree(model, tmp_path, *([floats(2, 3), np.array(go)] for go in (True, False, True)))
    assert '{"y", SARTOR_FLOAT32, -1, {-1, -1},' in (tmp_path / "net.h").read_text()


def test_it_finds_a_branch_that_needs_one_value_and_other_sizes(tmp_path):
    model = onnx_bytes("""g (float[n, m] x, int64 rate) => (float[a, b] y)
        <int64 high = {16000}, int64[2] by_512 = {-1, 512}> {
        is_high = Equal(rate, high)
        y = If(is_high) <then_branch = t () => (float[c, 512] z) { z = Reshape(x, by_512) },
                         else_branch = e () => (float[d, e] z) { z = Neg(x) }>
    }""")
    runs = [(1, 7, 8000), (1, 512, 16000), (3, 1024, 16000), (2, 2, 0)]
    agree(model, tmp_path, *([floats(n, m), np.array(rate)] for n, m, rate in runs))


GROWING = onnx_bytes("""g (float[2] x, int64 trips) => (float[a] grown, float[b, 2] rows) {
    grown, rows = Loop(trips, "", x) <body = b (int64 i, bool go, float[c] so_far)
                                          => (bool more, float[d] next, float[2] row) {
        more = Identity(go)
        number = Cast <to = 1> (i)
        row = Mul(x, number)
        next = Concat <axis = 0> (so_far, row)
    }>
}""")


def test_a_loop_grows_and_collects_up_to_the_limits(tmp_path):
    runs = ([floats(2), np.array(trips)] for trips in (3, 0, 200, 1))
    library = agree(GROWING, tmp_path, *runs, limits=Limits(loop_trips=500))
    with pytest.raises(
        ValueError, match="501 or more trips, which is past the limit loop_trips=500"
    ):
        library.run([floats(2), np.array(501)])


def test_sizes_may_come_from_data(tmp_path):
    model = onnx_bytes("""g (float[n] x) => (float[1, k] y) {
        positive = Relu(x)
        places = NonZero(positive)
        y = Gather(x, places)
    }""")
    agree(model, tmp_path, floats(9), -np.ones(4, "f"), np.float32([-1, 2]), floats(5000))


def test_counts_of_one_mask_are_not_searched_one_by_one(tmp_path, monkeypatch):
    picks = "".join(f"at{n} = NonZero(p{n}) y{n} = Gather(x, at{n}) " for n in range(6))
    masks = "".join(f"p{n + 1} = Add(p{n}, p0) " for n in range(5))
    model = onnx_bytes(f"""g (float[n] x) => (float[1, k] y) {{
        p0 = Relu(x) {masks} {picks} y = Sum(y0, y1, y2, y3, y4, y5)
    }}""")
    builds, build = [], variants.build_graph
    monkeypatch.setattr(variants, "build_graph", lambda *x: builds.append(x) or build(*x))
    library = exported(model, tmp_path).Model()
    assert len(builds) <= 6
    for x in (np.float32([-1, 2]), np.float32([-1]), floats(700)):
        assert_same(library.run(x).values(), [6 * x[None, x > 0]])


def test_a_cache_may_be_named_after_another_size(tmp_path):
    model = onnx_bytes("""g (float[1, s, 2] x, float[1, s] past) => (float[1, t] y) {
        new = ReduceMax <axes = [2], keepdims = 0> (x)
        y = Concat <axis = 1> (past, new)
    }""")
    agree(model, tmp_path, *([floats(1, 4, 2), floats(1, past)] for past in (0, 4, 9)))


def test_state_lasts_until_a_reset(tmp_path):
    library = agree(summing(), tmp_path, *[floats(3)] * 4)
    library.reset_state()
    assert_same(library.run(np.zeros(3, "f")).values(), [np.float32([1, 2, 3])])


def test_random_numbers_follow_a_seed_and_else_never_repeat(tmp_path):
    model = onnx_bytes("g () => (float[50] y) { y = RandomUniform <shape = [50]> () }")
    module, loaded = exported(model, tmp_path), sartor.load(model, seed=2**63 + 5)
    seeded, draws = module.Model(seed=2**63 + 5), [loaded.run([])["y"] for _ in range(2)]
    for _ in range(2):
        assert_same([seeded.run([])["y"] for _ in draws], draws)
        seeded.reset_state()
    assert not np.array_equal(module.Model().run([])["y"], module.Model().run([])["y"])


def test_it_takes_the_options_of_load(tmp_path):
    model = onnx_bytes("""g (float[n, 3, h, w] x) => (float[n, 3, 1, 1] y) {
        inner = Relu(x)
        y = GlobalAveragePool(inner)
    }""")
    frames = Preprocess(mean=100, std=[1, 2, 3], frame_order="BGRA")
    frame = np.random.default_rng(0).integers(0, 256, (1, 5, 6, 4), np.uint8)
    agree(model, tmp_path, frame, preprocess=frames, shapes=(5, 6, 4), outputs=["inner", "y"])
    assert "#define NET_MAY_ALLOCATE 0" in (tmp_path / "net.h").read_text()


def test_the_module_needs_only_numpy(tmp_path):
    exported(summing(), tmp_path)
    script = """import sys, numpy, net
print(*net.Model().run(numpy.ones(3, "f")).values(), {"sartor", "llvmlite"} & set(sys.modules))"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
        == b"[2. 3. 4.] set()\n"
    )


def test_a_refusal_lists_every_layer_and_pinned_size_and_writes_nothing(tmp_path):
    model = onnx_bytes("""g (float[2, 2] x, double[3] wide, float[1, 1, 4] picture, float[3] scales)
                         => (float a, double[3] b, float[1, 1, m] c) {
        [volume] a = Det(x)
        [waves] b = Sin(wide)
        [zoom] c = Resize(picture, "", scales)
    }""")
    sample = [floats(2, 2), np.ones(3), floats(1, 1, 4), np.float32([1, 1, 2])]
    with pytest.raises(UnsupportedError) as refusal:
        sartor.export(model, tmp_path / "new" / "folder", inputs=sample)
    for words in ("'volume' has no generated kernel", "'waves' has no", "needs code of its own"):
        assert words in str(refusal.value)
    assert not [*tmp_path.iterdir()]


def test_a_model_that_refuses_made_up_inputs_asks_for_a_sample(tmp_path):
    model = onnx_bytes(
        "g (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    )
    with pytest.raises(InputError, match="give it a sample of real ones"):
        sartor.export(model, tmp_path)
    library = exported(model, tmp_path, inputs=[floats(6), np.int64([2, 3])]).Model()
    for shape in ([3, 2], [1, 6], [-1, 2], [6, -1]):
        x = floats(6)
        assert_same(library.run([x, np.int64(shape)]).values(), [x.reshape(shape)])
