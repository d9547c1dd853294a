"""The words in which a network is stored. Files hold them, so none may ever change or go.

If a method, a parameter or a field is renamed, its stored name stays and is translated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sartor import ops
from sartor.frontends.network.operators import UntrimmedPool

# The methods of `Network`, each with its parameters. All take `name` too.
CALLS = {
    "apply": "descriptor inputs quantization",
    "argmax": "x axis keepdims last dtype",
    "argmin": "x axis keepdims last dtype",
    "batch_norm": "x mean variance gamma beta epsilon layout quantization",
    "batch_to_space": "x block crops layout",
    "binary": "function a b quantization",
    "bitcast": "x dtype",
    "broadcast": "x shape",
    "cast": "x dtype",
    "channel_shuffle": "x groups axis",
    "clamp": "x low high quantization",
    "concat": "tensors axis quantization",
    "constant": "values dtype quantization",
    "conv": "x weights bias stride padding dilation groups layout quantization",
    "conv_transpose": "x weights bias stride padding dilation groups layout quantization",
    "cumulative": "function x axis exclusive reverse quantization",
    "depth_to_space": "x block layout",
    "dequantize": "x",
    "detections": (
        "encodings scores anchors classes most_detections least_score most_overlap scales "
        "classes_per_box most_per_class"
    ),
    "determinant": "x",
    "elu": "x alpha quantization",
    "fourier": "x axis inverse onesided",
    "gather": "x indices axis",
    "gather_elements": "x indices axis",
    "gather_nd": "x indices",
    "hard_sigmoid": "x alpha beta quantization",
    "input": "shape dtype quantization example",
    "instance_norm": "x gamma beta epsilon layout quantization",
    "l2_norm": "x axes epsilon quantization",
    "leaky_relu": "x alpha quantization",
    "lstm": (
        "x weights recurrent biases state peepholes layer_norm projection projection_bias "
        "activation cell_clip projection_clip time_major layer_norm_scales unprojected"
    ),
    "matmul": "a b bias quantization",
    "output": "x",
    "pad": "x padding mode value",
    "pool": "function x window stride padding dilation ceiling count_padding layout quantization",
    "prelu": "x alpha quantization",
    "quantize": "x quantization dtype",
    "reduce": "function x axes keepdims quantization",
    "relu": "x quantization",
    "reshape": "x shape",
    "resize": "x size factor interpolation coordinates layout quantization",
    "response_norm": "x radius axes bias alpha beta quantization",
    "reverse": "x axes",
    "roi_align": "x boxes images size scale samples",
    "scatter": "x indices updates axis combine",
    "select": "condition then otherwise quantization",
    "shape": "x dtype",
    "slice": "x index",
    "softmax": "x axis beta log quantization",
    "space_to_batch": "x block padding layout",
    "space_to_depth": "x block layout",
    "split": "x sizes axis",
    "stack": "tensors axis quantization",
    "tile": "x repeats",
    "top_k": "x count axis least dtype",
    "transpose": "x axes",
    "unary": "function x quantization",
    "views": "x origins sizes",
}


@dataclass(frozen=True)
class Descriptor:
    kind: type[Any]
    fields: Mapping[str, Any]  # the type of each


_WHOLES = tuple[int, ...]
_MARGINS = tuple[tuple[int, int], ...]
_POOL = {"pooling": ops.Pooling, "window": _WHOLES, "sliding": ops.Sliding, "count_padding": bool}

# What `Network.apply` takes. The member of an enumeration is its name in lower case.
DESCRIPTORS = {
    "batch_norm": Descriptor(ops.BatchNorm, {"axis": int, "epsilon": float}),
    "binary": Descriptor(ops.Binary, {"function": ops.BinaryFunction}),
    "clamp": Descriptor(ops.Clamp, {"low": float, "high": float}),
    "concat": Descriptor(ops.Concat, {"axis": int}),
    "conv": Descriptor(ops.Conv, {"sliding": ops.Sliding, "groups": int}),
    "leaky_relu": Descriptor(ops.LeakyRelu, {"alpha": float}),
    "matmul": Descriptor(ops.MatMul, {}),
    "pool": Descriptor(UntrimmedPool, _POOL),  # only files of the first release have it
    "pooling": Descriptor(ops.Pool, _POOL),
    "prelu": Descriptor(ops.PRelu, {}),
    "region": Descriptor(ops.Region, {"origin": _WHOLES, "shape": _WHOLES, "steps": _WHOLES}),
    "reshape": Descriptor(ops.Reshape, {"shape": _WHOLES}),
    "sliding": Descriptor(
        ops.Sliding,
        {"strides": _WHOLES, "dilations": _WHOLES, "padding": _MARGINS, "ceiling": bool},
    ),
    "softmax": Descriptor(ops.Softmax, {"axis": int, "beta": float, "log": bool}),
    "split": Descriptor(ops.Split, {"regions": tuple[ops.Region, ...]}),
    "transpose": Descriptor(ops.Transpose, {"permutation": _WHOLES}),
    "unary": Descriptor(ops.Unary, {"function": ops.UnaryFunction}),
}
