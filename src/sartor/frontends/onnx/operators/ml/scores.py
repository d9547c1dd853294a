"""Turns a model's raw scores into its outputs: transformed scores and class labels."""

from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import arg_extreme, cast, reduce, softmax, unary
from sartor.frontends.importer.compose.shapes import concatenate, gather, squeeze
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.formulas import I64, at_most, less, subtract, where
from sartor.frontends.onnx.operators.ml.attributes import as_constant
from sartor.ir import Value
from sartor.ops import Reduction, UnaryFunction
from sartor.ops.base import require

Transform = Literal["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
_NEARLY_ZERO = 1e-7


def transformed(scores: Value, transform: Transform) -> Value:
    """Applies `post_transform`. SOFTMAX_ZERO leaves out scores that are 0, unless all are."""
    if transform == "LOGISTIC":
        return unary(UnaryFunction.SIGMOID, scores)
    if transform == "SOFTMAX_ZERO":
        sizes = unary(UnaryFunction.ABS, scores)
        all_zero = at_most(reduce(Reduction.MAX, sizes, [1]), _NEARLY_ZERO)
        left_out = where(all_zero, scores, -np.inf)
        scores = where(at_most(sizes, _NEARLY_ZERO), left_out, scores)
    return scores if transform == "NONE" else softmax(scores, 1)


def for_both_classes(score: Value, is_probability: bool) -> Value:
    """Returns both classes' scores from the second's, which is a probability or a margin."""
    first = subtract(1, score) if is_probability else unary(UnaryFunction.NEG, score)
    return concatenate([first, score], 1)


def best_label(scores: Value, labels: Integers) -> Value:
    """Returns the label of each row's highest score. A tie goes to the first class."""
    fits = len(labels) == scores.shape[1]
    require(fits, f"it has {len(labels)} label(s) for {scores.shape[1]} classes")
    return gather(as_constant(labels, I64), arg_extreme(scores, 1, I64, least=False), 0)


def label_by_threshold(score: Value, threshold: float, labels: Integers) -> Value:
    """Returns the second of two labels where `score` is above the threshold, else the first."""
    return gather(as_constant(labels, I64), cast(less(threshold, squeeze(score, [1])), I64), 0)
