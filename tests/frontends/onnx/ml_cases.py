"""A table of the operators of `ai.onnx.ml`."""

import itertools

import numpy as np
from onnx import numpy_helper

from tests.frontends.harness import floats, ints, run_reference, stored
from tests.frontends.onnx.writer import Case

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
_random = np.random.default_rng(2)


class MlCase(Case):
    def __init__(self, name, *operands, ml_opset=3, **attributes):
        super().__init__(f"ai.onnx.ml.{name}", *operands, **attributes)
        self.ml_opset = ml_opset

    def __str__(self):
        words = [each for each in self.attributes.values() if isinstance(each, str | int)]
        return "-".join(map(str, [self.name, self.operands[0].dtype, *words]))

    def changed(self, **attributes):
        name, how = self.name.rpartition(".")[2], {"outputs": self.outputs}
        attributes = self.attributes | attributes
        return MlCase(name, *self.operands, ml_opset=self.ml_opset, **how, **attributes)


def numbers(count):
    return _random.standard_normal(count).tolist()


def tensor(values, dtype=np.float32):
    return numpy_helper.from_array(np.array(values, dtype))


def features():
    x, whole = floats(5, 3), ints(5, 3, dtype=np.int64)
    for each in (x, x[0], whole, x.astype(np.float64)):
        yield MlCase("Scaler", each, offset=numbers(3), scale=numbers(3))
    yield MlCase("Scaler", x, offset=[0.5], scale=[-2.0])
    for norm in ("MAX", "L1", "L2"):
        yield MlCase("Normalizer", np.vstack([x, -np.abs(x), 0 * x]), norm=norm)
        yield MlCase("Normalizer", whole[0], norm=norm)
    yield MlCase("Binarizer", np.append(x, np.float32(0.5)), threshold=0.5)
    yield MlCase("Binarizer", whole, threshold=-1.5, peer=run_reference)
    gaps = np.where(x > 1, np.float32(np.nan), np.round(x))
    yield MlCase("Imputer", gaps, imputed_value_floats=numbers(3), replaced_value_float=np.nan)
    yield MlCase("Imputer", gaps, imputed_value_floats=[7.0])
    yield MlCase("Imputer", whole % 3, imputed_value_int64s=[7, 8, 9], replaced_value_int64=2)
    for each in (x, whole[0], floats(2, 2, 3)):
        yield MlCase("ArrayFeatureExtractor", each, np.array([[2, 0], [1, 2]]))
    yield MlCase("ArrayFeatureExtractor", x, stored(1, np.int64))
    yield MlCase("FeatureVectorizer", x, floats(5, 2, 2), x, inputdimensions=[2, 4, 5])
    yield MlCase("FeatureVectorizer", whole[0], inputdimensions=[3])
    for each in (whole, x):
        yield MlCase("OneHotEncoder", each, cats_int64s=[3, -1, 0, 2])
    yield MlCase("OneHotEncoder", whole % 3, cats_int64s=[2, 0, 1], zeros=0)
    keys = {"keys_int64s": [3, -1, 2**40, 1]}
    yield MlCase("LabelEncoder", whole, **keys, values_int64s=[5, 6, 7, 8])
    yield MlCase("LabelEncoder", whole, **keys, values_floats=numbers(4), default_float=9.0)
    keys = {"keys_floats": [0.0, np.nan, -1.0]}
    yield MlCase("LabelEncoder", gaps, **keys, values_int64s=[5, 6, 7], default_int64=1, ml_opset=4)
    lists = {"keys_tensor": [3, -1, 1], "values_tensor": [4, 5, 6], "default_tensor": [0]}
    lists = {name: tensor(each, np.int64) for name, each in lists.items()}
    yield MlCase("LabelEncoder", whole, **lists, ml_opset=4)


def linear_models():
    x = floats(9, 4)
    yield MlCase("LinearRegressor", x[0], coefficients=numbers(4))
    for transform in TRANSFORMS:
        model = {"coefficients": numbers(12), "intercepts": numbers(3), "post_transform": transform}
        yield MlCase("LinearRegressor", x, targets=3, **model)
        yield MlCase("LinearClassifier", x, classlabels_ints=[7, -2, 4], outputs=2, **model)
    model = {"coefficients": numbers(4), "intercepts": [0.3], "classlabels_ints": [5, 9]}
    yield MlCase("LinearClassifier", ints(9, 4), outputs=2, **model)


def support_vector_machines():
    x = floats(20, 3) / 3
    for kernel in ("RBF", "LINEAR", "POLY", "SIGMOID"):
        shared = {"kernel_type": kernel, "kernel_params": [0.4, 0.2, 3.0]}
        model = {"support_vectors": numbers(15), "coefficients": numbers(5), "rho": [0.1], **shared}
        yield MlCase("SVMRegressor", x, n_supports=5, one_class=int(kernel == "SIGMOID"), **model)
        for counts in ([2, 3], [2, 1, 3, 2]):
            classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
            plain = MlCase(
                "SVMClassifier",
                x,
                outputs=2,
                classlabels_ints=[9, 4, 7, 1][:classes],
                vectors_per_class=counts,
                support_vectors=numbers(3 * sum(counts)),
                coefficients=numbers((classes - 1) * sum(counts)),
                rho=numbers(pairs),
                **shared,
            )
            yield plain
            if kernel == "RBF":
                yield plain.changed(prob_a=numbers(pairs), prob_b=numbers(pairs))
    model = {"kernel_params": [0.0] * 3, "rho": [0.2]}
    yield MlCase("SVMRegressor", x, coefficients=numbers(3), **model)
    labels = {"classlabels_ints": [3, 1, 2], "outputs": 2}
    yield MlCase("SVMClassifier", x, coefficients=numbers(9), **labels, **model)
    # Points that lie close together and far from the origin.
    far = {"support_vectors": [1000.5, 3000.0, -2000.0, 1.0], "coefficients": [1.0, 2.0]}
    near = (np.reshape(far["support_vectors"] * 3, (6, 2)) + floats(6, 2) / 4).astype(np.float32)
    kernel = {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 0.0]}
    yield MlCase("SVMRegressor", near, n_supports=2, rho=[0.0], **far, **kernel)


def samples(dtype=np.float32):
    """Small whole numbers, which often equal a threshold, and some NaNs."""
    x = _random.integers(-2, 3, (60, 3)).astype(dtype)
    return np.where(_random.random(x.shape) < 0.1, np.nan, x) if x.dtype.kind == "f" else x


def numbered_trees(prefix, targets, least_weight=-1, modes=MODES[:5]):
    """Three trees of seven nodes and one that is a leaf. A leaf has a weight for each target."""
    nodes, weights = [], []
    for tree, count in ((0, 7), (1, 7), (2, 1), (3, 7)):
        for number in range(count):
            if 2 * number + 1 < count:
                test = _random.choice(modes), _random.integers(3), _random.integers(-1, 2) * 1.0
                nodes.append((tree, number, *test, 2 * number + 1, 2 * number + 2, number % 2))
            else:
                nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
                weights += [(tree, number, n, _random.uniform(least_weight, 0.3)) for n in targets]
    names = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{each}" for each in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{each}" for each in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return {name: np.array(each).tolist() for name, each in zip(names, columns, strict=True)}


def regressor(x, **attributes):
    return MlCase("TreeEnsembleRegressor", x, n_targets=3, **attributes)


def classifier(x, labels, **attributes):
    return MlCase("TreeEnsembleClassifier", x, classlabels_int64s=labels, outputs=2, **attributes)


def ensemble(dtype=np.float32, **attributes):
    """Two trees, in which nodes 1 and 3 test for the members of a set."""
    return MlCase(
        "TreeEnsemble",
        samples(dtype),
        ml_opset=5,
        n_targets=2,
        tree_roots=[0, 3],
        nodes_modes=tensor([0, 6, 3, 6, 1], np.uint8),
        nodes_featureids=[0, 1, 2, 2, 0],
        nodes_splits=tensor([0, 0, -1, 0, 1], dtype),
        nodes_truenodeids=[1, 0, 2, 4, 5],
        nodes_trueleafs=[0, 1, 1, 1, 1],
        nodes_falsenodeids=[2, 1, 3, 4, 6],
        nodes_falseleafs=[0, 1, 1, 0, 1],
        nodes_missing_value_tracks_true=[1, 0, 1, 0, 0],
        membership_values=tensor([-2, 1, 2, np.nan, 0, np.nan], dtype),
        leaf_targetids=[0, 1, 0, 1, 0, 1, 0],
        leaf_weights=tensor(numbers(7), dtype),
        **attributes,
    )


def trees():
    aggregates = ["AVERAGE", "SUM", "MIN", "MAX"]
    for number, (aggregate, transform) in enumerate(itertools.product(aggregates, TRANSFORMS[::2])):
        how = {"aggregate_function": aggregate, "post_transform": transform}
        how |= {"base_values": numbers(3)} if number % 3 else {}
        targets = [2, 0, 1] if number % 3 else [2, 0]
        yield regressor(samples(), **how, **numbered_trees("target", targets))
    # ONNX Runtime drops the base value of a target that no leaf has a weight for.
    one_target = numbered_trees("target", [0])
    yield regressor(samples(), base_values=numbers(3), peer=run_reference, **one_target)
    yield regressor(np.nan_to_num(samples()), **numbered_trees("target", [1], modes=MODES[5:]))
    precise = numbered_trees("target", [0])
    for name in ("nodes_values", "target_weights"):
        precise[f"{name}_as_tensor"] = tensor(np.add(precise.pop(name), 1e-12), np.float64)
    yield regressor(samples(np.float64), **precise)
    for transform, dtype in zip(TRANSFORMS, ("f4", "f8", "i8", "i4"), strict=True):
        model = {"post_transform": transform, **numbered_trees("class", [0, 1, 2])}
        yield classifier(samples(dtype), [4, 9, 2], base_values=numbers(3), **model)
    yield classifier(samples(), [4, 9], **numbered_trees("class", [0], least_weight=0))
    margins = numbered_trees("class", [0], least_weight=-0.4)
    yield classifier(samples(), [4, 9], **margins)
    yield classifier(samples(), [4, 9], base_values=[0.1], post_transform="LOGISTIC", **margins)
    for number, dtype in enumerate([np.float32, np.float64] * 2):
        yield ensemble(dtype, aggregate_function=number)
    yield ensemble(post_transform=3)


CASES = [*features(), *linear_models(), *support_vector_machines(), *trees()]
