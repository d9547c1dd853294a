"""Plans matrix products of a single row, such as a language model's while it decodes.

Such a product uses each weight once, so its speed is that of reading the weights. Where the number
of rows is open, a layer has one kernel for a single row and one for more, and each run picks.
"""

from __future__ import annotations

from dataclasses import replace

from sartor.backends.cpu.schedules.base import is_pointwise
from sartor.ir import SymDim, is_one
from sartor.ir.symbolic import as_argument, value_of
from sartor.kernels.expr import Expr, cast
from sartor.kernels.primitives import Combine, Contract, Fold, Reduce, axis, folded
from sartor.kernels.rewrite import Rewriter

_ROWS_TAG = 16  # which no argument of a plan has


def may_have_one_row(contract: Contract) -> bool:
    """Returns whether it is a matrix product whose open number of rows is likely ever to be 1.

    A wrong guess only costs speed.
    """
    _, height, rows, _, _ = contract.shape
    if not (isinstance(rows, SymDim) and is_one(height) and is_pointwise(contract)):
        return False
    return value_of(rows, dict.fromkeys(rows.symbols, 1)) <= 1


def with_open_rows(contract: Contract) -> Contract:
    """Hides a matrix product's number of rows, so that its packing is that for any number."""
    shape, source = contract.shape, contract.source
    if not (contract.weights.constant and is_one(shape[1]) and is_pointwise(contract)):
        return contract
    rows = shape[2] if isinstance(shape[2], SymDim) else as_argument(shape[2], _ROWS_TAG)
    source = replace(source, shape=(*source.shape[:2], rows, *source.shape[3:]))
    return replace(contract, shape=(*shape[:2], rows, *shape[3:]), source=source)


def first_row(contract: Contract) -> Contract:
    """Returns the matrix product of only the first row."""
    shape, source = contract.shape, contract.source
    source = replace(source, shape=(*source.shape[:2], 1, *source.shape[3:]))
    return replace(contract, shape=(*shape[:2], 1, *shape[3:]), source=source)


def as_reduction(contract: Contract) -> Reduce:
    """Rewrites a float product of one row as a sum, which reads the weights where they lie.

    The sum's last axis, along which its vectors run, is the depth if the weights are contiguous
    along that, and otherwise the channels.
    """
    images, _, _, groups, channels = contract.shape
    depth, scalar = contract.source.shape[4], contract.initial.type
    along_depth = is_one(contract.weights.strides[4])
    image, group = axis(0), axis(1)
    channel, step = (axis(2), axis(3)) if along_depth else (axis(3), axis(2))
    value = cast(contract.source[image, 0, 0, group, step], scalar)
    weight = cast(contract.weights[image, group, 0, 0, step, channel], scalar)
    renamed: dict[Expr, Expr | int] = {axis(1): 0, axis(2): 0, axis(3): group, axis(4): channel}
    total = folded(scalar) + Rewriter(renamed)(contract.initial)
    return Reduce(
        (images, groups, *((channels, depth) if along_depth else (depth, channels))),
        (False, False, not along_depth, along_depth),
        (Fold(Combine.SUM, value * weight),),
        contract.store.rewritten(Rewriter({**renamed, folded(scalar): total})),
    )
