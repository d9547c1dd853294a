"""What standalone workloads compute, and what they refuse."""

import numpy as np
import pytest

from sartor import ModelError, Quantization, UnsupportedError
from sartor import workloads as w
from tests.graphs import assert_close
from tests.runtime.models import noise
from tests.runtime.standalone.helpers import executed, info, softmax

BYTES = info(1, 4, dtype=np.uint8, scale=0.1, zero_point=7)
PROBABILITIES = info(1, 4, dtype=np.uint8, scale=1 / 256)
AVERAGE = w.Pool(w.Pooling.AVERAGE, (2, 2), w.Sliding(strides=(2, 2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("axis", [1, -1])
def test_batch_norm_with_a_fused_activation(manager, axis, dtype):
    x = noise(2, 5, 3, 5).astype(dtype)
    statistics = [(noise(5, seed=n) + 2 * (n == 1)).astype(dtype) for n in range(4)]
    given = [each.copy() for each in statistics]
    tensor = info(*x.shape, dtype=dtype)
    workload = w.Workload(
        w.BatchNorm(axis, epsilon=1e-4),
        [tensor, *given],
        [tensor],
        activation=w.Clamp(0, 0.5),
        manager=manager,
    )
    for each in given:  # the workload has its own copy
        each[...] = 9
    mean, variance, beta, gamma = (each.astype(np.float64) for each in statistics)
    expected = gamma * (np.moveaxis(x, axis, -1) - mean) / np.sqrt(variance + 1e-4) + beta
    assert_close(*executed(workload, x), np.moveaxis(expected, -1, axis).clip(0, 0.5).astype(dtype))
    if manager.context.backend != "reference":
        assert (
            len(manager.context._backend._device_constants) == 3
        )  # the mean, a multiplier and beta
        assert workload.memory_needs.nbytes == 0


@pytest.mark.parametrize(("beta", "expected"), [(1, [8, 22, 61, 165]), (2, [1, 4, 30, 221])])
def test_a_quantized_softmax_is_one_kernel(manager, beta, expected):
    workload = w.Workload(w.Softmax(-1, beta), [BYTES], [PROBABILITIES], manager=manager)
    (result,) = executed(workload, np.array([[10, 20, 30, 40]], np.uint8))
    assert result.tolist() == [expected]
    assert manager.context.backend == "reference" or workload.memory_needs.nbytes == 0


def test_prelu_with_a_computed_alpha_of_another_rank(manager):
    x, alpha = noise(2, 3, 1), noise(4, seed=1)
    workload = w.Workload(w.PRelu(), [info(2, 3, 1), info(4)], [info(2, 3, 4)], manager=manager)
    assert_close(*executed(workload, x, alpha), np.where(x < 0, x * alpha, x))


def test_prelu_with_a_quantized_constant(manager):
    alpha = np.array([2, 4, 6, 8], np.uint8), Quantization((0.125,), (0,))
    tensor = info(1, 4, dtype=np.uint8, scale=0.5, zero_point=100)
    workload = w.Workload(w.PRelu(), [tensor, alpha], [tensor], manager=manager)
    (result,) = executed(workload, np.array([[92, 92, 110, 92]], np.uint8))
    assert result.tolist() == [[98, 96, 110, 92]]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_pooling_and_convolution_in_either_layout(manager, layout):
    def arranged(array):
        return np.ascontiguousarray(array.transpose(0, 3, 1, 2) if layout == "NCHW" else array)

    x, weights, bias = noise(2, 4, 6, 5), noise(2, 2, 5, 3, seed=1), noise(3, seed=2)
    blocks = x.reshape(2, 2, 2, 3, 2, 5)
    for descriptor, constants, expected in [
        (AVERAGE, [], blocks.mean((2, 4))),
        (
            w.Conv(AVERAGE.sliding),
            [weights, bias],
            np.einsum("nyaxbc,abco->nyxo", blocks, weights) + bias,
        ),
    ]:
        inputs, outputs = [info(*arranged(x).shape), *constants], [info(*arranged(expected).shape)]
        workload = w.Workload(descriptor, inputs, outputs, layout=layout, manager=manager)
        assert_close(*executed(workload, arranged(x)), arranged(expected))


def test_a_splitter_requantizes_and_its_views_may_overlap(manager):
    split = w.Split([w.Region([0, 0], [1, 3]), w.Region([0, 1], [1, 3])])
    outputs = [info(1, 3, dtype=np.uint8, scale=s, zero_point=7) for s in (0.1, 0.05)]
    workload = w.Workload(split, [BYTES], outputs, manager=manager)
    first, second = executed(workload, np.array([[7, 8, 9, 10]], np.uint8))
    assert (first.tolist(), second.tolist()) == ([[7, 8, 9]], [[9, 11, 13]])


def test_empty_tensors_and_scalars(manager):
    for x in (noise(0, 3), np.array(-2, np.float32)):
        workload = w.Workload(w.Clamp(), [info(*x.shape)], [info(*x.shape)], manager=manager)
        np.testing.assert_array_equal(*executed(workload, x), np.maximum(x, 0), strict=True)


def test_it_knows_what_it_is():
    first, second = (w.Workload(w.Softmax(1), [info(2, 3)], [info(2, 3)], name="p") for _ in "ab")
    assert (first.name, first.descriptor, first.context.backend) == ("p", w.Softmax(1), "cpu")
    assert first.input_infos == first.output_infos == (info(2, 3),)
    assert first.guid != second.guid
    assert_close(*executed(first, noise(2, 3)), softmax(noise(2, 3)))


X, IMAGE = info(2, 3), info(1, 4, 4, 3)


@pytest.mark.parametrize(
    ("descriptor", "inputs", "outputs", "options", "message"),
    [
        (w.Softmax(1), [X, X], [X], {}, "takes 1 inputs, not 2"),
        (w.Softmax(1), [], [X], {}, "takes 1 inputs, not 0"),
        (w.Softmax(1), [X], [X, X], {}, "1 output.*not 2"),
        (w.Softmax(1), [X], [], {}, "1 output.*not 0"),
        (w.Softmax(1), X, [X], {}, "inputs must be a list"),
        (w.Softmax(1), [X], [info(3, 2)], {}, r"must be float32\[2, 3\], not float32\[3, 2\]"),
        (w.Softmax(1), [X], [info(2, 3, dtype=np.float16)], {}, "not float16"),
        (w.Softmax(2), [X], [X], {}, "axis 2"),
        (w.Softmax(-3), [X], [X], {}, "axis -3"),
        (w.Softmax("1"), [X], [X], {}, "`axis` needs int"),
        (w.Softmax(1), [info("batch", 3)], [X], {}, "whole numbers"),
        (w.Softmax(1), [[1.0, 2.0]], [X], {}, "no TensorInfo and no array"),
        (w.Softmax(1), [info(2, dtype=complex)], [X], {}, "cannot have type"),
        (w.Softmax(1), [BYTES], [BYTES], {}, "1/256"),
        (w.Softmax(1), [BYTES], [info(1, 4, dtype=np.uint8)], {}, "1/256.*no quantization"),
        (w.Softmax(1), [info(4, dtype=np.uint8, scale=0.0)], [X], {}, "scale"),
        (w.Softmax(1), [X], [X], {"layout": "NCHW"}, "only Pool and Conv"),
        (w.Softmax(1), [X], [X], {"activation": AVERAGE}, "not elementwise"),
        (w.Clamp(), [BYTES], [info(1, 4, dtype=np.uint8)], {}, "must have quantization"),
        (w.BatchNorm(1), [X, *[noise(2)] * 4], [X], {}, r"shape \[3\]"),
        (w.PRelu(), [X, info(2)], [X], {}, "do not broadcast"),
        (w.Split((w.Region((0, 2), (2, 2)),)), [X], [info(2, 2)], {}, "leaves the input"),
        (w.Pool("max", (2, 2)), [IMAGE], [IMAGE], {}, "`pooling` needs Pooling"),
        (w.Pool(w.Pooling.MAX, (2.5, 2)), [IMAGE], [IMAGE], {}, "`window` needs int"),
        (w.Pool(w.Pooling.MAX, 2), [IMAGE], [IMAGE], {}, "`window` needs a tuple"),
        (AVERAGE, [IMAGE], [IMAGE], {"layout": "CHW"}, "layout is"),
        (w.Softmax, [X], [X], {}, "not a descriptor"),
    ],
)
def test_a_mistake_names_the_layer(descriptor, inputs, outputs, options, message):
    with pytest.raises(ModelError, match=f"^\\w+ 'mine'.*{message}"):
        w.Workload(descriptor, inputs, outputs, name="mine", **options)


def test_a_layer_without_a_kernel_names_itself():
    with pytest.raises(UnsupportedError, match=r"^FloorMod 'rest'.*remainder of floats"):
        w.Workload(w.Binary(w.BinaryFunction.FLOOR_MOD), [X, X], [X], name="rest")
