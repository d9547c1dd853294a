"""The network builder, with the layers that work on images, rows and matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from sartor import ops
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.compose.quantization import dequantized
from sartor.frontends.importer.compose.shapes import squeeze, transpose, unsqueeze
from sartor.frontends.network.arguments import (
    DataLayout,
    Margins,
    Sizes,
    from_layout,
    is_channels_first,
    listed,
    margins,
    member,
    real,
    to_layout,
    whole,
    wholes,
)
from sartor.frontends.network.arithmetic import Arithmetic
from sartor.frontends.network.normalizing import Normalizing
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.rearranging import Rearranging
from sartor.frontends.network.recorder import layer
from sartor.frontends.network.recurrent import Recurrent
from sartor.frontends.network.series import Series
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Op, Quantization, Shape, Value
from sartor.ops.base import require

Padding = Margins | Literal["same"]
PoolingName = Literal["max", "average", "l2"]
InterpolationName = Literal["linear", "floor", "ceil", "half_down", "half_up"]
CoordinatesName = Literal[
    "asymmetric",
    "align_corners",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
]


class Network(Arithmetic, Normalizing, Rearranging, Recurrent, Series):
    """A model that is built by calls, for `sartor.load`. Each call checks and types its layer.

    Arrays and numbers may stand in for tensors, and are copied. `quantization` is the output's.
    """

    @layer
    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """The weights are laid out as the input is, with output channels in place of the batch."""
        sliding = _sliding(self._spatial_rank(x), stride, padding, dilation)
        count = whole(groups, "groups")

        def op_for(sizes: Shape, taps: Shape) -> Op:
            return ops.Conv(sliding(sizes, taps), count)

        return self._convolve(op_for, x, weights, bias, layout, quantization)

    @layer
    def conv_transpose(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Sizes = 1,
        padding: Margins = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Each pixel adds its weighted window to the output. The weights are as for `conv`.

        Padding is cut off the output. Negative padding adds pixels that hold only the bias.
        """
        spatial = self._spatial_rank(x)
        steps = wholes(stride, "the stride", spatial), wholes(dilation, "the dilation", spatial)
        sliding = ops.Sliding(*steps, margins(padding, spatial))
        op = ops.ConvTranspose(sliding, whole(groups, "groups"))
        return self._convolve(lambda sizes, taps: op, x, weights, bias, layout, quantization)

    def _convolve(
        self,
        op_for: Callable[[Shape, Shape], Op],
        x: Operand,
        weights: Operand,
        bias: Operand | None,
        layout: DataLayout,
        quantization: Quantization | None,
    ) -> Tensor:
        """`op_for` takes the sizes of the image and of the window."""
        rank = self._rank(x)
        require(self._rank(weights) == rank, f"the weights must have rank {rank}")

        def action(x: Value, weights: Value, *bias: Value) -> Value:
            x = from_layout(x, layout)
            weights = transpose(from_layout(weights, layout), (*range(1, rank), 0))
            op = op_for(x.shape[1:-1], weights.shape[:-2])
            return to_layout(apply_operator(op, [x, weights, *bias], quantization)[0], layout)

        return self._record(action, x, weights, *([] if bias is None else [bias]))

    @layer
    def matmul(
        self,
        a: Operand,
        b: Operand,
        bias: Operand | None = None,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """`a @ b` as in NumPy, plus a bias for each column."""
        row, column = self._rank(a) == 1, self._rank(b) == 1
        by_channel = isinstance(b, Tensor) and b.quantization and b.quantization.axis is not None
        by_row = isinstance(a, Tensor) and a.quantization and a.quantization.axis is not None
        require(not (row and by_row) and not (column and by_channel), "a vector takes one scale")

        def action(a: Value, b: Value, *bias: Value) -> Value:
            a, b = unsqueeze(a, [0]) if row else a, unsqueeze(b, [1]) if column else b
            (product,) = apply_operator(ops.MatMul(), [a, b, *bias], quantization)
            return squeeze(product, [-2] * row + [-1] * column)

        return self._record(action, a, b, *([] if bias is None else [bias]))

    @layer
    def pool(
        self,
        function: PoolingName,
        x: Operand,
        window: Sizes | None = None,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceiling: bool = False,
        count_padding: bool = False,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Without a window it pools the whole image. The stride defaults to the window.

        Padding supplies no values, and a window of nothing else gives 0. `count_padding` makes a
        mean divide by padded cells too. `ceiling` also takes a window that overhangs the padding.
        """
        pooling, spatial = member(ops.Pooling, function, "the function"), self._spatial_rank(x)
        taps = None if window is None else wholes(window, "the window", spatial)
        sliding = _sliding(spatial, (taps or 1) if stride is None else stride, padding, dilation)

        def action(x: Value) -> Value:
            x = from_layout(x, layout)
            sizes = x.shape[1:-1]
            movement = replace(sliding(sizes, taps or sizes), ceiling=bool(ceiling))
            op = ops.Pool(pooling, taps or sizes, movement, bool(count_padding))
            return to_layout(apply_operator(op, [x], quantization)[0], layout)

        return self._record(action, x)

    @layer
    def batch_norm(
        self,
        x: Operand,
        *,
        mean: Operand,
        variance: Operand,
        gamma: Operand,
        beta: Operand,
        epsilon: float = 1e-5,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """gamma * (x - mean) / sqrt(variance + epsilon) + beta, for each channel."""
        require(real(epsilon, "epsilon") >= 0, f"epsilon must not be negative, and is {epsilon}")
        axis = resolve_axis(1 if is_channels_first(layout) else -1, self._rank(x))
        op = ops.BatchNorm(axis, float(epsilon))
        return self._wire(op, quantization, x, mean, variance, beta, gamma)

    @layer
    def softmax(
        self,
        x: Operand,
        axis: int = -1,
        *,
        beta: float = 1.0,
        log: bool = False,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Of beta * x. On 8 bits its output must have scale 1/256, and the lowest zero point."""
        axis = resolve_axis(whole(axis, "the axis"), self._rank(x))
        return self._wire(ops.Softmax(axis, real(beta, "beta"), bool(log)), quantization, x)

    @layer
    def resize(
        self,
        x: Operand,
        size: Sizes | None = None,
        *,
        factor: Sizes | None = None,
        interpolation: InterpolationName = "linear",
        coordinates: CoordinatesName = "half_pixel",
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """To this `size` of the spatial axes, or by a whole `factor`."""
        require((size is None) != (factor is None), "it takes either a size or a factor")
        spatial, by_factor = self._spatial_rank(x), size is None
        given = wholes(factor if by_factor else size, "the size or factor", spatial)
        how = member(ops.Interpolation, interpolation, "the interpolation")
        where = member(ops.Coordinates, coordinates, "the coordinates")
        first = 2 if is_channels_first(layout) else 1

        def action(x: Value) -> list[Value]:
            shape = list(x.shape)
            for axis, number in enumerate(given, first):
                shape[axis] = shape[axis] * number if by_factor else number
            return apply_operator(ops.Resize(tuple(shape), how, where), [x], quantization)

        return self._record(action, x)

    @layer
    def detections(
        self,
        encodings: Operand,
        scores: Operand,
        anchors: Operand,
        *,
        classes: int,
        most_detections: int,
        least_score: float,
        most_overlap: float,
        scales: Sequence[float],
        classes_per_box: int = 1,
        most_per_class: int | None = None,
        name: str | None = None,
    ) -> list[Tensor]:
        """An SSD detector's best boxes, their classes, their scores and their count, as float32."""
        divisors = [real(each, "a scale") for each in listed(scales, "the scales")]
        require(len(divisors) == 4, "the scales must be those of y, x, height and width")
        op = ops.DetectionPostProcess(
            whole(classes, "classes"),
            whole(most_detections, "most_detections"),
            real(least_score, "least_score", finite=False),
            real(most_overlap, "most_overlap"),
            (divisors[0], divisors[1], divisors[2], divisors[3]),
            whole(classes_per_box, "classes_per_box"),
            None if most_per_class is None else whole(most_per_class, "most_per_class"),
        )

        def action(*inputs: Value) -> list[Value]:
            return apply_operator(op, [dequantized(each) for each in inputs])

        return self._record_all(action, self._operands(encodings, scores, anchors))

    def _spatial_rank(self, x: Operand) -> int:
        require(self._rank(x) >= 3, "its input lacks a batch, a channel or a spatial axis")
        return self._rank(x) - 2


def _sliding(
    rank: int, stride: Sizes, padding: Padding, dilation: Sizes
) -> Callable[[Shape, Shape], ops.Sliding]:
    """The movement for given sizes of the image and of the window."""
    strides, dilations = wholes(stride, "the stride", rank), wholes(dilation, "the dilation", rank)
    if isinstance(padding, str):
        require(padding == "same", f"the padding must be numbers or 'same', not {padding!r}")
        return lambda sizes, taps: ops.Sliding.same(sizes, taps, strides, dilations)
    fixed = ops.Sliding(strides, dilations, margins(padding, rank))
    return lambda sizes, taps: fixed
