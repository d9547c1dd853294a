"""Models of `ai.onnx.ml`: their kernels, their converted files, damage, and what is refused."""

import numpy as np
import onnx
import pytest
from onnx import helper

import sartor
from sartor import InputError, LimitError, Limits, ModelError, UnsupportedError
from tests.frontends.harness import assert_same, floats, run_onnxruntime, run_sartor
from tests.frontends.onnx import ml_cases
from tests.frontends.onnx.ml_cases import (
    MlCase,
    classifier,
    ensemble,
    numbered_trees,
    regressor,
    samples,
    tensor,
)
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.serialized.helpers import convert

ONE_OF_EACH = {case.name: case for case in reversed(ml_cases.CASES)}
FOREST = regressor(samples(), **numbered_trees("target", [0]))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_converted_file_runs_on_the_default_back_ends(name):
    data, arrays = ONE_OF_EACH[name].write()
    assert_same(sartor.load(convert(data)).run(arrays).values(), run_sartor(data, arrays))


@pytest.mark.parametrize("rows", [0, 1, 20_000])
def test_a_forest_takes_any_number_of_rows(rows):
    data, (x,) = FOREST.write()
    model = onnx.load_from_string(data)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    picks = np.arange(rows) % len(x)
    results = run_sartor(model.SerializeToString(), [x[picks]])
    assert_same(results, [run_onnxruntime(data, [x])[0][picks]])


def test_nodes_may_have_any_numbers_in_any_order():
    def scrambled(name, values):
        is_number = name.endswith(("nodeids", "treeids"))
        return [2**60 - 7 * each if is_number else each for each in reversed(values)]

    lists = {k: scrambled(k, v) for k, v in FOREST.attributes.items() if isinstance(v, list)}
    assert_same(run_sartor(*FOREST.changed(**lists).write()), run_onnxruntime(*FOREST.write()))


def leaves_only(weights, classes):
    """A tree for each weight, which is a single leaf."""
    zeros, trees = [0] * len(weights), list(range(len(weights)))
    ids = ("nodeids", "featureids", "truenodeids", "falsenodeids")
    nodes = {f"nodes_{each}": zeros for each in ids} | {"nodes_treeids": trees}
    nodes |= {"nodes_modes": ["LEAF"] * len(weights), "nodes_values": [0.0] * len(weights)}
    leaves = {"treeids": trees, "nodeids": zeros, "ids": classes, "weights": weights}
    return nodes | {f"class_{name}": each for name, each in leaves.items()}


@pytest.mark.parametrize(
    ("weights", "classes", "transform", "label", "scores"),
    [
        ([0.1] * 5, [0] * 5, "NONE", 4, [0.5, 0.5]),  # a tie of votes goes to the first class
        ([0.7, 0.3], [0, 1], "NONE", 4, [0.7, 0.3]),
        ([0.3, 0.7], [0, 1], "NONE", 9, [0.3, 0.7]),
        ([0.7], [1], "NONE", 9, [0.3, 0.7]),
        ([np.log(1.5)], [0], "LOGISTIC", 9, [0.4, 0.6]),  # a margin, though none is negative
    ],
)
def test_the_label_of_two_classes_is_the_one_with_the_higher_score(
    weights, classes, transform, label, scores
):
    case = classifier(
        floats(1, 1), [4, 9], post_transform=transform, **leaves_only(weights, classes)
    )
    assert_same(run_sartor(*case.write()), [np.array([label]), np.float32([scores])])


def test_a_single_score_is_transformed_too():
    case = MlCase(
        "LinearRegressor", np.float32([[0]]), coefficients=[1.0], post_transform="LOGISTIC"
    )
    assert_same(run_sartor(*case.write()), [np.float32([[0.5]])])


def test_transforms_have_the_numbers_of_the_specification():
    """ONNX Runtime swaps these two, so it gives only the scores before them."""
    case = ensemble()
    powers = np.exp(run_onnxruntime(*case.write())[0])
    for number, total in ((1, powers.sum(1, keepdims=True)), (2, 1 + powers)):
        assert_same(run_sartor(*case.changed(post_transform=number).write()), [powers / total])


def with_entry(case, name, index, value):
    values = list(case.attributes[name])
    values[index] = value
    return case.changed(**{name: values})


SVC = ONE_OF_EACH["ai.onnx.ml.SVMClassifier"]
DAMAGE = [
    (with_entry(FOREST, "nodes_truenodeids", 1, 1), "form a cycle"),
    (with_entry(FOREST, "nodes_falsenodeids", 2, 0), "form a cycle"),
    (with_entry(FOREST, "nodes_truenodeids", 0, 7), "tree 0 has no node 7"),
    (with_entry(FOREST, "nodes_falsenodeids", 0, -1), "tree 0 has no node -1"),
    (with_entry(FOREST, "nodes_nodeids", 4, 3), "the same number"),
    (with_entry(FOREST, "nodes_featureids", 0, 3), "feature 3, but there are 3"),
    (with_entry(FOREST, "nodes_featureids", 0, -1), "feature -1"),
    (with_entry(FOREST, "target_ids", 0, 3), "target 3, but there are 3"),
    (with_entry(FOREST, "target_treeids", 0, 9), "tree 9 has no node"),
    (FOREST.changed(nodes_values=[0.0]), "lists of its nodes differ"),
    (FOREST.changed(target_weights=[0.0]), "lists of its leaves differ"),
    (FOREST.changed(base_values=[0.0] * 2), "2 base value"),
    (FOREST.changed(n_targets=0), "no targets"),
    (with_entry(ensemble(), "nodes_falsenodeids", 3, 3), "form a cycle"),
    (with_entry(ensemble(), "nodes_truenodeids", 0, 5), "node 5, but there are 5"),
    (with_entry(ensemble(), "nodes_truenodeids", 1, 7), "leaf 7, but there are 7"),
    (with_entry(ensemble(), "tree_roots", 0, -1), "node -1"),
    (with_entry(ensemble(), "leaf_targetids", 0, 2), "target 2"),
    (ensemble().changed(nodes_modes=tensor([7] * 5, np.uint8)), "unknown mode"),
    (ensemble().changed(membership_values=tensor([1, np.nan])), "must list 2 set"),
    (SVC.changed(vectors_per_class=[6, -1]), "a count for each of 2 classes"),
    (SVC.changed(vectors_per_class=[2**40, 3]), "support_vectors has 15 number"),
    (SVC.changed(rho=[0.0] * 2), "rho must have"),
    (SVC.changed(prob_a=[1.0]), "prob_a and prob_b"),
    (MlCase("LinearRegressor", floats(2, 3), coefficients=[1.0] * 4), "not 1 row.s. of 3"),
    (MlCase("Scaler", floats(2, 3), offset=[1.0] * 2, scale=[1.0]), "offset has 2 number"),
]


@pytest.mark.parametrize(("case", "cause"), DAMAGE, ids=[cause for _, cause in DAMAGE])
def test_damage_is_named_at_load(case, cause):
    with pytest.raises(ModelError, match=cause):
        sartor.load(case.write()[0], backends=["reference"])


def test_the_limits_hold_for_trees():
    with pytest.raises(LimitError, match="tensor_bytes"):
        sartor.load(FOREST.changed(n_targets=2**40).write()[0])
    with pytest.raises(LimitError, match="levels deep"):
        sartor.load(FOREST.write()[0], limits=Limits(layers=2))


def test_an_unknown_category_fails_the_run_if_the_model_says_so():
    case = MlCase("OneHotEncoder", np.array([1, 5]), cats_int64s=[1, 2], zeros=0)
    with pytest.raises(InputError, match="5 is not one of the model's categories"):
        run_sartor(*case.write())


def node(kind, inputs, outputs, **attributes):
    return helper.make_node(kind, inputs, outputs, domain="ai.onnx.ml", **attributes)


LINEAR = {"coefficients": [1.0, -1.0], "intercepts": [0.0, 0.0]}


def test_a_zip_map_is_refused_with_advice_and_its_input_can_be_had():
    nodes = [
        node("LinearClassifier", ["x"], ["label", "scores"], classlabels_ints=[0, 1], **LINEAR),
        node("ZipMap", ["scores"], ["maps"], classlabels_int64s=[0, 1]),
    ]
    data = onnx_model(nodes, {"x": (1, 1)}, ["label", "maps"]).SerializeToString()
    for refuse in (sartor.load, convert):
        with pytest.raises(UnsupportedError, match=r"ZipMap .* `options=\{'zipmap': False\}`"):
            refuse(data)
    assert_same(run_sartor(data, [np.float32([[2]])], outputs=["scores"]), [np.float32([[2, -2]])])


def test_string_labels_are_refused_with_advice():
    only = node("LinearClassifier", ["x"], ["y", "z"], classlabels_strings=["a", "b"], **LINEAR)
    with pytest.raises(UnsupportedError, match="string labels; fit the model on integer labels"):
        sartor.load(onnx_model([only], {"x": (1, 1)}).SerializeToString())


def test_an_old_opset_matters_only_if_a_node_is_of_it():
    nodes = [node("Binarizer", ["x"], ["y"]), helper.make_node("Neg", ["y"], ["z"])]
    data = onnx_model(nodes[:1], {"x": (2,)}, opset=1).SerializeToString()
    assert_same(run_sartor(data, [np.float32([3, -3])]), [np.float32([1, 0])])
    with pytest.raises(UnsupportedError, match=r"opset 6; .*version_converter\.convert_version"):
        sartor.load(onnx_model(nodes, {"x": (2,)}, ["z"], opset=6).SerializeToString())
