"""Linear regression and classification."""

from sartor.frontends.importer.compose.arithmetic import dense
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.ml.attributes import Floats, as_constant, feature_rows, matrix
from sartor.frontends.onnx.operators.ml.scores import (
    Transform,
    best_label,
    for_both_classes,
    label_by_threshold,
    transformed,
)
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ops.base import require


def linear_scores(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    """Computes `count` scores for each row of `x`. `coefficients` has a row for each score."""
    weights = matrix(coefficients, count, x.shape[1], "coefficients")
    fits = len(intercepts) in (0, count)
    require(fits, f"it has {len(intercepts)} intercept(s) for {count} score(s)")
    return dense(x, as_constant(weights.T), as_constant(intercepts) if intercepts else None)


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Value:
    scores = linear_scores(feature_rows(x), coefficients, intercepts, targets)
    return transformed(scores, post_transform)


@operator("ai.onnx.ml.LinearClassifier", ignores=["multi_class"])  # only a record of the training
def linear_classifier(
    x: Value,
    *,
    classlabels_ints: Integers,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
) -> list[Value]:
    x = feature_rows(x)
    count = len(intercepts) or len(coefficients) // max(int(x.shape[1]), 1)
    scores = linear_scores(x, coefficients, intercepts, count)
    if count > 1:
        return [best_label(scores, classlabels_ints), transformed(scores, post_transform)]
    if len(classlabels_ints) != 2:  # one class: the label says whether a sample is in it
        return [label_by_threshold(scores, 0, (0, 1)), transformed(scores, post_transform)]
    both = for_both_classes(scores, is_probability=post_transform == "NONE")
    return [label_by_threshold(scores, 0, classlabels_ints), transformed(both, post_transform)]
