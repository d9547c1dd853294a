"""TreeEnsemble, and the older TreeEnsembleRegressor and TreeEnsembleClassifier.

The older two identify a node by its tree and by its number within that tree.
"""

from collections.abc import Sized
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import cast
from sartor.frontends.importer.compose.shapes import sliced
from sartor.frontends.importer.nodes import Integers, Weights
from sartor.frontends.onnx.operators.formulas import F32, I64, add
from sartor.frontends.onnx.operators.ml.attributes import (
    F64,
    Floats,
    as_constant,
    feature_rows,
    float_type,
    tensor_elements,
)
from sartor.frontends.onnx.operators.ml.forest import (
    COMPARISONS,
    MEMBER,
    Forest,
    TreeNodes,
    require_indices,
)
from sartor.frontends.onnx.operators.ml.scores import (
    Transform,
    best_label,
    for_both_classes,
    label_by_threshold,
    transformed,
)
from sartor.frontends.onnx.registry import operator
from sartor.ir import Array, Value
from sartor.ops import Reduction
from sartor.ops.base import require
from sartor.support.errors import ModelError

Mode = Literal[
    "LEAF", "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"
]
# TreeEnsemble's attributes select from these two by position.
_AGGREGATES = {
    "AVERAGE": Reduction.MEAN,
    "SUM": Reduction.SUM,
    "MIN": Reduction.MIN,
    "MAX": Reduction.MAX,
}
_TRANSFORMS: tuple[Transform, ...] = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
_HINTS = ["nodes_hitrates", "nodes_hitrates_as_tensor"]  # these are only hints for speed


def _rows(x: Value) -> Value:
    return feature_rows(x, float_type(x))


def _reals(floats: Floats, tensor: Weights | None) -> Array:
    """Returns a list of floats, which a file gives as a tensor where it needs float64."""
    require(not (floats and tensor), "it has a list both as floats and as a tensor")
    return np.array(tensor_elements(tensor) if tensor else floats, F64)


def _require_same_length(what: str, *lists: Sized) -> None:
    require(len(set(map(len, lists))) == 1, f"the lists of its {what} differ in length")


class _NodeIndex:
    """Finds nodes in the file's lists by their trees and their numbers."""

    def __init__(self, trees: Array, numbers: Array) -> None:
        require(len(trees), "it has no trees")
        self._all_trees, self._all_numbers = np.unique(trees), np.unique(numbers)
        self._trees, self._numbers = trees, numbers
        self._keys, self._places = np.unique(self._key(trees, numbers), return_index=True)
        require(len(self._keys) == len(trees), "two nodes of one tree have the same number")

    def _key(self, trees: Array, numbers: Array) -> Array:
        """Combines each tree and number into one integer, by rank so that it cannot overflow."""
        ranks = np.searchsorted(self._all_trees, trees), np.searchsorted(self._all_numbers, numbers)
        return np.asarray(ranks[0] * len(self._all_numbers) + ranks[1])

    def find(self, trees: Array, numbers: Array) -> Array:
        nearest = np.searchsorted(self._keys, self._key(trees, numbers))
        places = self._places.take(nearest, mode="clip")
        if (lacking := (self._trees[places] != trees) | (self._numbers[places] != numbers)).any():
            raise ModelError(f"tree {trees[lacking][0]} has no node {numbers[lacking][0]}")
        return places


def _numbered_forest(
    modes: tuple[Mode, ...],
    of_nodes: tuple[Integers, Integers, Integers, Integers, Integers],
    thresholds: Array,
    nan_is_true: Integers,
    of_weights: tuple[Integers, Integers, Integers],
    weights: Array,
) -> Forest:
    """Builds the `Forest` for one of the older operators, from the lists in its attributes.

    `of_nodes` holds each node's tree, number and feature, and the numbers of its true and false
    child. `of_weights` holds each weight's tree, leaf number and target.
    """
    nan_is_true = nan_is_true or (0,) * len(modes)
    _require_same_length("nodes", modes, *of_nodes, thresholds, nan_is_true)
    _require_same_length("leaves", *of_weights, weights)
    trees, numbers, features, *children = (np.array(each, I64) for each in of_nodes)
    weight_trees, weight_numbers, targets = (np.array(each, I64) for each in of_weights)
    codes = {name: code for code, name in enumerate(COMPARISONS)} | {"LEAF": -1}
    comparisons = np.array([codes[each] for each in modes], I64)
    inner, index = comparisons >= 0, _NodeIndex(trees, numbers)
    # A leaf leads to itself, whatever the file says.
    if_true, if_false = (index.find(trees, np.where(inner, each, numbers)) for each in children)
    takes_nan = np.array(nan_is_true, bool)
    nodes = TreeNodes(~inner, features, comparisons, thresholds, if_true, if_false, takes_nan)

    # A tree starts at the first of its nodes that is no other's child.
    is_child = np.zeros(len(modes), bool)
    is_child[if_true[inner]] = is_child[if_false[inner]] = True
    _, firsts = np.unique(trees[~is_child], return_index=True)
    require(len(firsts) == len(np.unique(trees)), "the nodes of its trees form a cycle")
    roots = np.flatnonzero(~is_child)[firsts]
    return Forest(nodes, roots, index.find(weight_trees, weight_numbers), targets, weights)


def _with_base(scores: Value, base: Array) -> Value:
    fits = len(base) in (0, scores.shape[1])
    require(fits, f"it has {len(base)} base value(s) for {scores.shape[1]} score(s)")
    return add(scores, as_constant(base, scores.type.dtype)) if len(base) else scores


@operator("ai.onnx.ml.TreeEnsembleRegressor", ignores=_HINTS)
def tree_ensemble_regressor(
    x: Value,
    *,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Weights | None = None,
    n_targets: int,
    nodes_falsenodeids: Integers,
    nodes_featureids: Integers,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_modes: tuple[Mode, ...],
    nodes_nodeids: Integers,
    nodes_treeids: Integers,
    nodes_truenodeids: Integers,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Weights | None = None,
    post_transform: Transform = "NONE",
    target_ids: Integers,
    target_nodeids: Integers,
    target_treeids: Integers,
    target_weights: Floats = (),
    target_weights_as_tensor: Weights | None = None,
) -> Value:
    forest = _numbered_forest(
        nodes_modes,
        (nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids),
        _reals(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        (target_treeids, target_nodeids, target_ids),
        _reals(target_weights, target_weights_as_tensor),
    )
    scores = forest.scores(_rows(x), n_targets, _AGGREGATES[aggregate_function])
    scores = _with_base(scores, _reals(base_values, base_values_as_tensor))
    return cast(transformed(scores, post_transform), F32)


@operator("ai.onnx.ml.TreeEnsembleClassifier", ignores=_HINTS)
def tree_ensemble_classifier(
    x: Value,
    *,
    base_values: Floats = (),
    base_values_as_tensor: Weights | None = None,
    class_ids: Integers,
    class_nodeids: Integers,
    class_treeids: Integers,
    class_weights: Floats = (),
    class_weights_as_tensor: Weights | None = None,
    classlabels_int64s: Integers,
    nodes_falsenodeids: Integers,
    nodes_featureids: Integers,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_modes: tuple[Mode, ...],
    nodes_nodeids: Integers,
    nodes_treeids: Integers,
    nodes_truenodeids: Integers,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Weights | None = None,
    post_transform: Transform = "NONE",
) -> list[Value]:
    """Returns each row's label and its scores.

    With two classes, exporters give all weights to one class, but mean the second class's score.
    That is a probability if no weight is negative and no transform follows, and otherwise a margin.
    """
    forest = _numbered_forest(
        nodes_modes,
        (nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids),
        _reals(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        (class_treeids, class_nodeids, class_ids),
        _reals(class_weights, class_weights_as_tensor),
    )
    labels, base = classlabels_int64s, _reals(base_values, base_values_as_tensor)
    scores = forest.scores(_rows(x), len(labels), Reduction.SUM)
    if len(labels) == 2 and len(scored := set(class_ids)) == 1:
        (column,) = scored
        own_base = base[column : column + 1] if len(base) == 2 else base
        score = _with_base(sliced(scores, {1: slice(column, column + 1)}), own_base)
        score = cast(score, F32)  # rounding lets float32 votes add up to an exact tie
        is_probability = post_transform == "NONE" and forest.weights.min() >= 0
        label = label_by_threshold(score, 0.5 if is_probability else 0, labels)
        scores = for_both_classes(score, is_probability)
    else:
        scores = _with_base(scores, base)
        label = best_label(scores, labels)
    return [label, cast(transformed(scores, post_transform), F32)]


@operator("ai.onnx.ml.TreeEnsemble", since=5, ignores=_HINTS)
def tree_ensemble(
    x: Value,
    *,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    leaf_targetids: Integers,
    leaf_weights: Weights,
    membership_values: Weights | None = None,
    n_targets: int,
    nodes_falseleafs: Integers,
    nodes_falsenodeids: Integers,
    nodes_featureids: Integers,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_modes: Weights,
    nodes_splits: Weights,
    nodes_trueleafs: Integers,
    nodes_truenodeids: Integers,
    post_transform: Literal[0, 1, 2, 3] = 0,
    tree_roots: Integers,
) -> Value:
    """The file lists inner nodes and leaves separately. In the table, the leaves come last."""
    modes, splits, weights = map(tensor_elements, (nodes_modes, nodes_splits, leaf_weights))
    takes_nan = nodes_missing_value_tracks_true or (0,) * len(modes)
    if_true, if_false = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    _require_same_length("nodes", modes, splits, nodes_featureids, takes_nan, *if_true, *if_false)
    _require_same_length("leaves", leaf_targetids, weights)
    require(set(modes.tolist()) <= set(range(MEMBER + 1)), "a node has an unknown mode")

    def places(numbers: Integers, leaf_flags: Integers) -> Array:
        indices, is_leaf = np.array(numbers, I64), np.array(leaf_flags, bool)
        require_indices(indices[is_leaf], len(weights), "leaf")
        require_indices(indices[~is_leaf], len(modes), "node")
        return np.where(is_leaf, len(modes) + indices, indices)

    inner = TreeNodes(
        np.zeros(len(modes), bool),
        np.array(nodes_featureids, I64),
        modes.astype(I64),
        splits.astype(F64),
        places(*if_true),
        places(*if_false),
        np.array(takes_nan, bool),
    )
    nodes = TreeNodes(*(np.pad(each, (0, len(weights))) for each in inner))
    nodes.is_leaf[len(modes) :] = True
    forest = Forest(
        nodes.without_sets(
            tensor_elements(membership_values) if membership_values else np.zeros(0)
        ),
        places(tree_roots, (0,) * len(tree_roots)),
        np.flatnonzero(nodes.is_leaf),
        np.array(leaf_targetids, I64),
        weights,
    )
    scores = forest.scores(_rows(x), n_targets, list(_AGGREGATES.values())[aggregate_function])
    return cast(transformed(scores, _TRANSFORMS[post_transform]), x.type.dtype)
