"""Support vector machines, with their parameters laid out as LIBSVM has them."""

import itertools
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import (
    cast,
    dense,
    matmul,
    reduce,
    scaled,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.formulas import (
    F32,
    add,
    clamp,
    less,
    multiply,
    subtract,
    where,
)
from sartor.frontends.onnx.operators.ml.attributes import (
    F64,
    Floats,
    as_constant,
    feature_rows,
    matrix,
)
from sartor.frontends.onnx.operators.ml.linear import linear_scores
from sartor.frontends.onnx.operators.ml.scores import (
    Transform,
    best_label,
    for_both_classes,
    transformed,
)
from sartor.frontends.onnx.registry import operator
from sartor.ir import Array, TensorType, Value, apply
from sartor.ir.types import require_possible
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require
from sartor.ops.core.categories import PairwiseCoupling

Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
_MIN_PROBABILITY = 1e-7


def _squared_distances(x: Value, vectors: Array) -> Value:
    """Computes the squared distance from each row to each vector, with one matrix product.

    The terms cancel for points that are close, so this uses float64 and centres on the vectors'
    mean.
    """
    middle = vectors.mean(0, F64)
    x, vectors = subtract(cast(x, F64), as_constant(middle, F64)), vectors - middle
    others = dense(x, as_constant(-2 * vectors.T, F64), as_constant(np.square(vectors).sum(1), F64))
    return clamp(cast(add(others, reduce(Reduction.SUM, multiply(x, x), [1])), F32), 0, np.inf)


def _kernel_values(
    x: Value, support_vectors: Floats, count: int, kernel: Kernel, parameters: Floats
) -> Value:
    """Evaluates the kernel function for each row and each of the `count` support vectors."""
    vectors = matrix(support_vectors, count, x.shape[1], "support_vectors")
    require(np.isfinite(vectors).all(), "a support vector is not finite")
    require(len(parameters) in (0, 3), "kernel_params must be gamma, coef0 and the degree")
    gamma, offset, degree = parameters or (0, 0, 0)
    if kernel == "RBF":
        return unary(UnaryFunction.EXP, scaled(_squared_distances(x, vectors), -gamma))
    products = matmul(x, as_constant(vectors.T))
    if kernel == "LINEAR":
        return products
    inner = add(scaled(products, gamma), offset)
    if kernel == "POLY":
        return with_number(BinaryFunction.POW, inner, degree)
    return unary(UnaryFunction.TANH, inner)


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
    rho: Floats,
    support_vectors: Floats = (),
) -> Value:
    """Without support vectors it is a linear model. With `one_class` it gives 1 or -1."""
    x = feature_rows(x)
    if n_supports:
        x = _kernel_values(x, support_vectors, n_supports, kernel_type, kernel_params)
    score = linear_scores(x, coefficients, rho, 1)
    if one_class:
        return where(less(0, score), scalar(1, F32), -1)
    return transformed(score, post_transform)


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Integers,
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Integers = (),
) -> list[Value]:
    """Classifies one against one: the class that wins the most pairwise decisions is the label.

    The scores are those decisions, or each class's probability if `prob_a` and `prob_b` are given.
    Without support vectors it is a linear model with one intercept for all classes.
    """
    x, classes = feature_rows(x), len(classlabels_ints)
    if not any(vectors_per_class):
        scores = linear_scores(x, coefficients, rho[:1] * classes, classes)
        return [best_label(scores, classlabels_ints), transformed(scores, post_transform)]
    fits = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0
    require(fits, f"vectors_per_class must have a count for each of {classes} classes")
    pairs = classes * (classes - 1) // 2
    require(len(rho) == pairs, f"rho must have a number for each of {pairs} pair(s) of classes")
    fits = len(prob_a) == len(prob_b) and len(prob_a) in (0, pairs)
    require(fits, f"prob_a and prob_b must have a number for each of {pairs} pair(s) of classes")

    x = _kernel_values(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    decisions = dense(x, as_constant(_by_pair(coefficients, vectors_per_class)), as_constant(rho))
    labels = best_label(_votes(decisions, classes), classlabels_ints)
    if prob_a:
        exponents = add(multiply(decisions, as_constant(prob_a)), as_constant(prob_b))
        chances = unary(UnaryFunction.SIGMOID, unary(UnaryFunction.NEG, exponents))
        require_possible(TensorType((x.shape[0], classes, classes), F64), "the table of chances")
        scores = apply(
            PairwiseCoupling(classes), clamp(chances, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        )
    else:
        scores = for_both_classes(decisions, is_probability=False) if pairs == 1 else decisions
    return [labels, transformed(scores, post_transform)]


def _by_pair(coefficients: Floats, vectors_per_class: Integers) -> Array:
    """Returns each support vector's weight in the decision of each pair of classes.

    The weight is 0 unless the vector's class is in the pair. The file leaves those zeros out: for
    each vector it has one coefficient for each of the other classes.
    """
    classes, count = len(vectors_per_class), sum(vectors_per_class)
    given = matrix(coefficients, classes - 1, count, "coefficients")
    shape = (count, classes * (classes - 1) // 2)
    require_possible(TensorType(shape, F32), "the table of coefficients")
    bounds = itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
    own, weights = [slice(*each) for each in bounds], np.zeros(shape, F32)
    for pair, (first, second) in enumerate(itertools.combinations(range(classes), 2)):
        weights[own[first], pair] = given[second - 1, own[first]]
        weights[own[second], pair] = given[first, own[second]]
    return weights


def _votes(decisions: Value, classes: int) -> Value:
    """Counts the pairs that each class wins. A positive decision is a win for the first class.

    Class `n` is the second of `n` pairs, so it starts with `n` votes, and each win moves one vote.
    """
    pairs = np.arange(decisions.shape[1])
    require_possible(TensorType((len(pairs), classes), F32), "the table of votes")
    (first, second), moves = np.triu_indices(classes, 1), np.zeros((len(pairs), classes), F32)
    moves[pairs, first], moves[pairs, second] = 1, -1
    return dense(cast(less(0, decisions), F32), as_constant(moves), as_constant(np.arange(classes)))
