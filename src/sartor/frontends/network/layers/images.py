"""The methods of `Network` for convolution, pooling, resizing and object detection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from sartor import ops
from sartor.frontends.importer.compose.quantization import dequantized
from sartor.frontends.importer.compose.shapes import transpose
from sartor.frontends.network.arguments import (
    DataLayout,
    PaddingSizes,
    Sizes,
    as_enum,
    as_int,
    as_ints,
    as_list,
    as_padding,
    as_real,
    from_channels_last,
    is_channels_first,
    to_channels_last,
)
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recorder import Recorder, layer
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Op, Quantization, Shape, Value, apply_all
from sartor.ops.base import require

Padding = PaddingSizes | Literal["same"]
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


class ImageLayers(Recorder):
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
        """Convolves `x` over any number of spatial axes.

        The weights have the input's layout, with output channels in place of the batch: OHWI for
        "NHWC", and OIHW for "NCHW".
        """
        sliding = _sliding_for_sizes(self._spatial_rank(x), stride, padding, dilation)
        count = as_int(groups, "groups")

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
        padding: PaddingSizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Computes a transposed convolution, with weights laid out as for `conv`.

        Each input pixel adds its weighted window to the output. Padding is cut off the output, and
        negative padding adds pixels that hold only the bias.
        """
        spatial = self._spatial_rank(x)
        steps = as_ints(stride, "the stride", spatial), as_ints(dilation, "the dilation", spatial)
        sliding = ops.Sliding(*steps, as_padding(padding, spatial))
        op = ops.ConvTranspose(sliding, as_int(groups, "groups"))
        return self._convolve(lambda sizes, taps: op, x, weights, bias, layout, quantization)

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
        """Pools over a window, or over the whole image if none is given.

        The stride defaults to the window. Padding supplies no values, and a window that holds only
        padding gives 0. `count_padding` makes an average divide by the padded cells too. `ceiling`
        rounds the output's size up, so that the last window may overhang the padding.
        """
        pooling, spatial = as_enum(ops.Pooling, function, "the function"), self._spatial_rank(x)
        taps = None if window is None else as_ints(window, "the window", spatial)
        sliding = _sliding_for_sizes(
            spatial, (taps or 1) if stride is None else stride, padding, dilation
        )

        def build(x: Value) -> Value:
            x = to_channels_last(x, layout)
            sizes = x.shape[1:-1]
            movement = replace(sliding(sizes, taps or sizes), ceiling=bool(ceiling))
            op = ops.Pool(pooling, taps or sizes, movement, bool(count_padding))
            return from_channels_last(apply_operator(op, [x], quantization)[0], layout)

        return self._record(build, x)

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
        """Resizes the spatial axes to the given `size`, or by a whole `factor`."""
        require((size is None) != (factor is None), "it takes either a size or a factor")
        spatial, by_factor = self._spatial_rank(x), size is None
        given = as_ints(factor if by_factor else size, "the size or factor", spatial)
        how = as_enum(ops.Interpolation, interpolation, "the interpolation")
        where = as_enum(ops.Coordinates, coordinates, "the coordinates")
        first = 2 if is_channels_first(layout) else 1

        def build(x: Value) -> list[Value]:
            shape = list(x.shape)
            for axis, number in enumerate(given, first):
                shape[axis] = shape[axis] * number if by_factor else number
            return apply_operator(ops.Resize(tuple(shape), how, where), [x], quantization)

        return self._record(build, x)

    @layer
    def roi_align(
        self,
        x: Operand,
        boxes: Operand,
        images: Operand,
        size: Sequence[int],
        *,
        scale: float = 1.0,
        samples: int = 0,
        name: str | None = None,
    ) -> Tensor:
        """Divides each box into a grid of `size` bins, and averages `x` over each bin.

        `x` has its channels last. A box is its left, top, right and bottom, and `images` gives the
        index in the batch of the image that each box lies in.
        """
        grid, count = as_ints(size, "the size"), as_int(samples, "the samples")
        op = ops.RegionPool(ops.RegionPooling.AVERAGE, grid, as_real(scale, "the scale"), count)
        operands = self._operand_ids(x, boxes) + self._operand_ids(images)
        return self._record_all(lambda *inputs: apply_all(op, *inputs), operands)[0]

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
        """Decodes an SSD detector's boxes and applies non-maximum suppression.

        The results are the best boxes, their classes, their scores and their count, all as float32.
        """
        divisors = [as_real(each, "a scale") for each in as_list(scales, "the scales")]
        require(len(divisors) == 4, "the scales must be those of y, x, height and width")
        op = ops.DetectionPostProcess(
            as_int(classes, "classes"),
            as_int(most_detections, "most_detections"),
            as_real(least_score, "least_score", finite=False),
            as_real(most_overlap, "most_overlap"),
            (divisors[0], divisors[1], divisors[2], divisors[3]),
            as_int(classes_per_box, "classes_per_box"),
            None if most_per_class is None else as_int(most_per_class, "most_per_class"),
        )

        def build(*inputs: Value) -> list[Value]:
            return apply_operator(op, [dequantized(each) for each in inputs])[: op.result_count]

        return self._record_all(build, self._operand_ids(encodings, scores, anchors))

    def _convolve(
        self,
        op_for: Callable[[Shape, Shape], Op],
        x: Operand,
        weights: Operand,
        bias: Operand | None,
        layout: DataLayout,
        quantization: Quantization | None,
    ) -> Tensor:
        """Records a convolution. `op_for` makes it from the image's and the window's sizes."""
        rank = self._rank(x)
        require(self._rank(weights) == rank, f"the weights must have rank {rank}")

        def build(x: Value, weights: Value, *bias: Value) -> Value:
            x = to_channels_last(x, layout)
            weights = transpose(to_channels_last(weights, layout), (*range(1, rank), 0))
            op = op_for(x.shape[1:-1], weights.shape[:-2])
            return from_channels_last(
                apply_operator(op, [x, weights, *bias], quantization)[0], layout
            )

        return self._record(build, x, weights, *([] if bias is None else [bias]))

    def _spatial_rank(self, x: Operand) -> int:
        require(self._rank(x) >= 3, "its input lacks a batch, a channel or a spatial axis")
        return self._rank(x) - 2


def _sliding_for_sizes(
    rank: int, stride: Sizes, padding: Padding, dilation: Sizes
) -> Callable[[Shape, Shape], ops.Sliding]:
    """Returns a function from the image's and the window's sizes to the window's `Sliding`.

    It is a function because "same" padding depends on sizes that may differ from run to run.
    """
    strides, dilations = (
        as_ints(stride, "the stride", rank),
        as_ints(dilation, "the dilation", rank),
    )
    if isinstance(padding, str):
        require(padding == "same", f"the padding must be numbers or 'same', not {padding!r}")
        return lambda sizes, taps: ops.Sliding.same(sizes, taps, strides, dilations)
    fixed = ops.Sliding(strides, dilations, as_padding(padding, rank))
    return lambda sizes, taps: fixed
