"""Cases for the ONNX operators that are composed of many graph operators, or run as functions."""

import itertools
from functools import partial

import numpy as np
from onnx import TensorProto

from tests.frontends.harness import Weight, bools, floats, ints, positive, run_reference, stored
from tests.frontends.onnx.writer import Case

listed = partial(stored, dtype=np.int64)
int32 = partial(np.array, dtype=np.int32)
newest = partial(Case, opset=29, peer=run_reference)


def arithmetic():
    for name in ("Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh"):
        yield Case(name, floats(20))
    for name in ("Asin", "Acos", "Atanh"):
        yield Case(name, np.tanh(floats(20) / 4))
    yield Case("Acosh", positive(20) + 1)
    for name in ("Log1p", "Expm1"):
        yield newest(name, positive(20) - 1)
    for direction in ("LEFT", "RIGHT"):
        yield Case("BitShift", np.uint8([201, 3, 77]), np.uint8([1, 7, 0]), direction=direction)
    yield newest("BitCast", floats(5), to=TensorProto.INT32)
    yield Case("Det", floats(2, 3, 3))
    for equation, *shapes in (
        ("bij, bjk -> bik", (2, 3, 4), (2, 4, 5)),
        ("ca,ab", (3, 4), (4, 5)),
        ("i,j", (3,), (4,)),
        ("iji->j", (3, 2, 3)),
        ("...ij,...jk->k...i", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("ab,bc,cd,a->d", (2, 3), (3, 4), (4, 5), (2,)),
        ("bhid,bhjd->bhij", (1, 2, 3, 4), (1, 2, 5, 4)),
    ):
        yield Case("Einsum", *(floats(*shape) for shape in shapes), equation=equation)
    yield Case("Einsum", ints(2, 3), ints(3, 4), equation="ij,jk")


def indexing():
    x, picks = floats(3, 4), np.array([[3, -4], [1, 2]])
    yield Case("GatherElements", x, picks, axis=-1)
    yield Case("GatherND", floats(2, 3, 4), np.array([[[2], [0]], [[1], [-1]]]), batch_dims=1)
    yield Case("Scatter", x, picks, floats(2, 2), axis=1, opset=10)
    for reduction in ("add", "mul", "max", "min"):
        yield Case("ScatterND", x, np.array([[1], [-2], [0]]), floats(3, 4), reduction=reduction)
        yield Case("ScatterElements", x, picks // 2, floats(2, 2), reduction=reduction)
    yield newest("ScatterND", ints(3), np.array([[1], [1]]), ints(2), reduction="mean")
    cache = floats(2, 2, 4, 3), floats(2, 2, 2, 3), np.array([3, 1])
    yield newest("TensorScatter", *cache, mode="circular")
    yield Case("ReverseSequence", floats(4, 3, 2), np.array([4, 1, 3]))
    yield Case("TopK", x, k=2, axis=0, outputs=2, opset=9)
    for largest in (0, 1):
        yield Case("TopK", ints(3, 30), listed([9]), largest=largest, outputs=2)
    yield Case("CumSum", x, listed(-2), exclusive=1, reverse=1)
    yield newest("CumProd", x, listed(1))
    yield Case("OneHot", np.array([[0, -1], [7, -4]]), listed([3]), floats(2), axis=1)
    for opset in (11, 13):
        yield Case("Hardmax", floats(2, 3, 4), axis=1, opset=opset)
    yield Case("Trilu", floats(2, 3, 4), np.array(-1))
    yield Case("Trilu", bools(4, 3), upper=0)
    yield Case("EyeLike", x, k=1, dtype=TensorProto.INT64)


def normalization():
    x, six, row = floats(2, 6, 3, 4) + 9, partial(floats, 6), partial(floats, 4)
    yield Case("LayerNormalization", x, floats(3, 4), row(), axis=-2, outputs=3)
    yield Case("LayerNormalization", x, row(), epsilon=0.1, opset=11)
    yield Case("RMSNormalization", x, row(), opset=23)
    yield Case("SimplifiedLayerNormalization", x, row(), epsilon=0.1, opset=13)
    yield Case("InstanceNormalization", x - 9, six(), six())
    yield Case("GroupNormalization", x - 9, six(), six(), num_groups=3)
    yield Case(
        "GroupNormalization",
        x - 9,
        floats(3),
        floats(3),
        num_groups=3,
        opset=18,
        peer=run_reference,
    )
    yield Case("MeanVarianceNormalization", x - 9, axes=[1, 3])
    yield Case("MeanVarianceNormalization", x - 9, across_channels=1, opset=8)
    yield Case("MeanVarianceNormalization", x - 9, normalize_variance=0, opset=8)
    for p in (1, 2):
        yield Case("LpNormalization", x * np.float32([0, 1, 1, 1]), axis=1, p=p)
    yield Case("LRN", x, size=5, alpha=0.1, beta=0.6, bias=2.0)


def signals():
    for inverse, parts in itertools.product((0, 1), (1, 2)):
        yield Case("DFT", floats(2, 8, 3, parts), inverse=inverse, opset=17)
    yield Case("DFT", floats(2, 5, 1), listed(8), onesided=1)
    for length in (7, 8, 12):
        yield newest("DFT", floats(2, 5, 2), listed(length), inverse=1, onesided=1)
    yield Case("STFT", floats(2, 50, 1), listed(7), floats(16))
    yield Case("STFT", floats(1, 20, 2), listed(3), None, listed(8), onesided=0)
    yield Case("MelWeightMatrix", *map(listed, (20, 128, 16000)), stored(60), stored(7600))
    for name in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        yield Case(name, listed(10), periodic=0)


def images():
    x = floats(2, 4, 5, 6)
    for order, movement in itertools.product((0, 1), ({"pads": [1, 1, 1, 1]}, {"ceil_mode": 1})):
        window = {"kernel_shape": [2, 3], "strides": [2, 2], "storage_order": order}
        yield Case("MaxPool", np.sign(x), outputs=2, **window, **movement)
    places = np.array([[[[5, 7], [13, 15]]]])
    yield Case("MaxUnpool", floats(1, 1, 2, 2), places, kernel_shape=[2, 2], strides=[2, 2])
    movement = {"pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2]}
    yield Case("Col2Im", floats(2, 12, 12), listed([5, 6]), listed([3, 2]), **movement)
    for mode, padding, corners in itertools.product(
        ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield Case("GridSample", x, floats(2, 7, 3, 2) / 3, **options)
    yield Case("GridSample", floats(1, 2, 3, 4, 5), floats(1, 2, 3, 2, 3) / 4)
    yield Case("GridSample", x, floats(2, 2, 2, 2) / 3, mode="bicubic", opset=16)
    yield Case("AffineGrid", floats(2, 2, 3), listed([2, 1, 4, 5]))
    operands = x, floats(6, 2, 3, 2), floats(2, 24, 3, 4) / 3, floats(6), positive(2, 12, 3, 4)
    yield Case("DeformConv", *operands, group=2, offset_group=2, peer=run_reference, **movement)
    boxes = np.float32([[0.5, 1, 9, 7.2], [-3, -2, 4, 4], [3, 3, 3.2, 3.1], [8, 5, 16, 14]])
    grid = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    for mode, samples, opset in itertools.product(("avg", "max"), (0, 1), (10, 16)):
        options = {"mode": mode, "sampling_ratio": samples, "opset": opset}
        yield Case("RoiAlign", x, boxes, np.array([1, 0, 0, 1]), **grid, **options)
    regions = np.insert(boxes, 0, [1, 0, 0, 1], 1)
    yield Case("MaxRoiPool", x, regions, pooled_shape=[2, 3], spatial_scale=0.5)


def resizes():
    x, sizes = floats(1, 2, 9, 7), listed([1, 2, 4, 12])
    for exclude, coordinates in itertools.product((0, 1), ("half_pixel", "align_corners")):
        options = {"exclude_outside": exclude, "coordinate_transformation_mode": coordinates}
        yield Case("Resize", x, None, None, sizes, mode="cubic", cubic_coeff_a=-0.5, **options)
        for mode in ("linear", "cubic"):
            yield newest("Resize", x, None, None, sizes, mode=mode, antialias=1, **options)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    for mode in ("nearest", "linear", "cubic"):
        region = stored([0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2])
        yield Case("Resize", x, region, None, sizes, mode=mode, **crop)
    corners = {"coordinate_transformation_mode": "align_corners", "mode": "linear"}
    yield Case("Resize", x, None, stored([1, 1, 0.6, 0.6]), **corners)


def functions():
    scores, labels = floats(4, 3, 2), np.array([[0, 2], [1, 1], [2, 0], [1, 2]])
    for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield Case(name, scores, labels, positive(3), ignore_index=1)
    yield Case("CenterCropPad", floats(5, 4, 3), listed([2, 7]), axes=[0, 1])
    heads = floats(2, 4, 3, 8) / 3, floats(2, 2, 5, 8) / 3, floats(2, 2, 5, 6)
    yield Case("Attention", *heads, floats(3, 5), is_causal=1, opset=23, peer=run_reference)
    angles = floats(9, 4), floats(9, 4), np.array([[0, 1, 2], [8, 4, 4]])
    yield Case("RotaryEmbedding", heads[0], *angles, interleaved=1, opset=23)


def retired():
    x = floats(2, 3, 5, 6)
    old = partial(Case, opset=8)
    for name in ("Affine", "ParametricSoftplus", "ScaledTanh"):
        yield old(name, x, alpha=1.5, beta=-0.4)
    yield old("Scale", x, scale=1.5)
    yield old("ImageScaler", x, scale=0.5, bias=[1.0, -2.0, 3.0])
    yield old("Crop", x, border=[1, 2, 2, 1])
    yield old("Crop", x, border=[1, 2, 0, 0], scale=[2, 4])
    yield old("DynamicSlice", x, listed([1, -3]), listed([9, -1]), listed([1, 3]))
    yield old("Upsample", x, scales=[1.0, 1.0, 2.0, 2.0], mode="linear")
    fill = {"input_as_shape": 1, "extra_shape": [2], "value": 1.5}
    yield old(
        "ConstantFill", listed([3]), peer=lambda *_: [np.full((3, 2), np.float32(1.5))], **fill
    )


def microsoft(name, *operands, **attributes):
    return Case(f"com.microsoft.{name}", *operands, **attributes)


def fused():
    x, row = floats(2, 3, 8), partial(floats, 8)
    convolved = floats(1, 2, 4, 4), Weight(floats(3, 2, 3, 3) / 9), floats(3)
    for name, numbers in (("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])):
        yield microsoft("FusedConv", *convolved, activation=name, activation_params=numbers)
    yield microsoft("FusedConv", *convolved, floats(1, 3, 2, 2), activation="Relu")
    product = floats(3, 8) / 9, floats(5, 8), floats(5)
    yield microsoft("FusedGemm", *product, transB=1, activation="Tanh")
    yield microsoft("FusedGemm", *product, transB=1, activation="Elu", activation_alpha=0.3)
    yield microsoft("FusedMatMul", x, floats(2, 5, 8), transB=1, alpha=0.5)
    yield microsoft("TransposeMatMul", x, floats(3, 4), transA=1)
    batches = {"transA": 1, "transBatchA": 1, "transBatchB": 1}
    yield microsoft("FusedMatMul", floats(4, 2, 3, 5), floats(4, 2, 3, 6), **batches)
    for name in ("Gelu", "FastGelu", "QuickGelu"):
        yield microsoft(name, x)
    for name in ("BiasGelu", "FastGelu"):
        yield microsoft(name, x, row())
    yield microsoft("QuickGelu", x, alpha=1.0)
    yield microsoft("SkipLayerNormalization", x, floats(3, 8), row(), row(), row(), epsilon=0.1)
    yield microsoft("SkipSimplifiedLayerNormalization", x, floats(2, 3, 8), row(), epsilon=0.1)
    tokens, flags = int32([[4, 0, 2], [1, 1, 3]]), int32([[1, 1, 0], [1, 0, 0]])
    tables = floats(5, 8), floats(4, 8)
    embed = partial(microsoft, "EmbedLayerNormalization", tokens, epsilon=0.1)
    yield embed(flags, *tables, floats(2, 8), row(), row(), flags, outputs=3)
    yield embed(None, *tables, None, row(), row(), None, int32([[3, 1, 0]]), outputs=2)


def attention():
    x, flags = floats(2, 3, 8) / 3, int32([[1, 1, 0], [1, 0, 1]])
    packed = partial(microsoft, "Attention", x, floats(8, 24) / 6, floats(24) / 3, num_heads=2)
    for mask in (None, flags, int32([2, 3]), int32([3, 2, 1, 0]), flags[:, None].repeat(3, 1)):
        yield packed(mask)
    yield packed(None, None, floats(1, 2, 3, 3), scale=0.3)
    yield packed(None, floats(2, 2, 2, 4, 4) / 3, unidirectional=1, outputs=2)
    uneven = {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 6]}
    yield microsoft("Attention", x, floats(8, 14) / 6, floats(14), **uneven)
    multiple = partial(microsoft, "MultiHeadAttention", x, num_heads=2)
    key, value, past = floats(2, 3, 8) / 3, floats(2, 3, 8), partial(floats, 2, 2, 4, 4)
    yield multiple(key, floats(2, 3, 6), floats(22) / 3, flags, floats(2, 1, 3, 3))
    yield multiple(key, value, None, None, None, past(), past(), unidirectional=1, outputs=3)
    yield multiple(past(), past(), floats(24) / 3)


def decoders():
    def part(*shape):
        return floats(*shape) / 3

    tables, narrow = (part(12, 8), part(12, 8)), (part(12, 4), part(12, 4))
    rotary = partial(microsoft, "RotaryEmbedding")
    places = np.array([[0, 1, 2], [11, 4, 4]])
    yield rotary(floats(2, 3, 32), places, *tables)
    yield rotary(floats(2, 3, 32), listed([5]), *tables, interleaved=1)
    yield rotary(floats(2, 2, 3, 16), places, *narrow, num_heads=2, rotary_embedding_dim=8)

    def grouped(length, before, lengths, *more, total=None, packed=False, **attributes):
        batch = len(lengths)
        sizes = (128, 0, 0) if packed else (64, 32, 32)
        new = [part(batch, length, size) if size else None for size in sizes]
        past = [part(batch, 2, before, 16) for _ in "kv"]
        counts = int32(lengths) - 1, int32(total or max(lengths))
        heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
        return microsoft("GroupQueryAttention", *new, *past, *counts, *more, **heads, **attributes)

    yield grouped(3, 0, [3, 3], *tables, packed=True, do_rotary=1)
    yield grouped(3, 4, [7], *tables, do_rotary=1, rotary_interleaved=1, scale=0.4)
    yield grouped(3, 4, [7], local_window_size=3, softcap=0.7)
    yield grouped(3, 4, [7], causal=0)
    yield grouped(1, 4, [5, 3], *tables, do_rotary=1)  # one sequence is shorter
    yield grouped(2, 9, [6])  # the cache has room to spare
    yield grouped(1, 4, [5, 5], *tables, np.array([[9], [2]]), part(2, 1, 1, 5), do_rotary=1)
    yield grouped(3, 0, [3, 3], *tables, places[::-1] % 5, do_rotary=1)


FAMILIES = (arithmetic, indexing, normalization, signals, images, resizes, functions, retired)
CASES = [case for family in (*FAMILIES, fused, attention, decoders) for case in family()]
