"""Models with subgraphs, and networks, for the tests of limits and for the fuzzer to start from."""

import numpy as np
from onnx import helper, parser

from sartor import workloads
from tests.frontends.harness import floats
from tests.frontends.network.helpers import F32, U8, network, noise, q
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.indexing_cases import long_lists
from tests.frontends.tflite.test_indexing import with_body
from tests.frontends.tflite.writer import Options, Writer
from tests.runtime.test_control_flow import one, subgraph

I32 = np.dtype(np.int32)


def onnx_text(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    return parser.parse_model(header + text).SerializeToString()


def onnx_functions(depth, calls=1):
    """Each function calls the next this many times, and the last negates."""

    def body(callee):
        names = ["x", *(f"t{n}" for n in range(1, calls)), "y"]
        return [
            helper.make_node(callee, [names[n]], [names[n + 1]], domain="own") for n in range(calls)
        ]

    model = onnx_model([helper.make_node("f1", ["x"], ["y"], domain="own")], {"x": (3,)})
    model.opset_import.add(domain="own", version=1)
    for level in range(1, depth + 1):
        nodes = body(f"f{level + 1}") if level < depth else [helper.make_node("Neg", ["x"], ["y"])]
        function = helper.make_function("own", f"f{level}", ["x"], ["y"], nodes, model.opset_import)
        model.functions.append(function)
    return model.SerializeToString()


def tflite_calls(depth, calls=1, from_main=(1,)):
    """Likewise with subgraphs. The main one calls those of these levels, in this order."""
    writer = Writer()
    graphs = [writer, *(writer.subgraph() for _ in range(depth))]
    for level, graph in enumerate(graphs):
        x = graph.input("x", (3,))
        for callee in from_main if level == 0 else [level + 1] * calls * (level < depth):
            options = Options("StableHLOComposite", name="f", decomposition_subgraph_index=callee)
            (x,) = graph.operator("STABLEHLO_COMPOSITE", [x], [F32], options)
        graph.outputs = [one(graph, "NEG", x) if level == depth else x]
    return writer.finish(writer.outputs)


def tflite_while(trips):
    writer, types = Writer(), [((), I32), ((3,), F32)]

    def test(w, i, x):
        return [one(w, "LESS", i, w.constant(np.array(trips, I32)), dtype=bool, shape=())]

    def body(w, i, x):
        return [
            one(w, "ADD", i, w.constant(np.array(1, I32)), dtype=I32, shape=()),
            one(w, "NEG", x),
        ]

    first, second = (subgraph(writer, types, each) for each in (test, body))
    options = Options("While", cond_subgraph_index=first, body_subgraph_index=second)
    inputs = [writer.constant(np.array(0, I32)), writer.input("x", (3,))]
    outputs = [writer.tensor(dtype, shape) for shape, dtype in types]
    return writer.finish(writer.operator("WHILE", inputs, outputs, options))


def with_subgraphs():
    yield from (onnx_functions(3, 2), tflite_calls(3, 2), tflite_while(3))
    yield onnx_text("""g(float[3] h, float[4, 3] x) => (float[] k, float[] y) {
        k, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [0], scan_output_axes = [1],
            body = b(float[3] a, float[3] e) => (float[3] s, float[3] r) {
                s = Add(a, e)  r = Neg(s) }> }""")
    yield onnx_text("""g(float[1, 5, 4] b, float[1, 2, 5] s) => (int64[] y, int64[] z)
        <int64[1] most = {3}, float[1] overlap = {0.5}> {
        y = NonMaxSuppression(b, s, most, overlap)  z = NonZero(s) }""")
    lists = {"window_dimensions": [2, 3], "window_strides": [2, 1], "base_dilations": [2, 1]}
    lists |= {"window_dilations": [1, 2], "padding": [1, 2, -1, 1], "body_subgraph_index": 1}
    operands, options = [floats(4, 8), floats()], long_lists("StablehloReduceWindow", **lists)
    yield with_body("STABLEHLO_REDUCE_WINDOW", "STABLEHLO_ADD", operands, 2, options)[0]
    lists = {"update_window_dims": [0, 2], "inserted_window_dims": [0], "index_vector_dim": 1}
    lists |= {"scatter_dims_to_operand_dims": [1, 0], "update_computation_subgraph_index": 1}
    operands = [floats(3, 4, 2), np.array([[0, 2], [2, 1], [1, 0], [0, 1]], I32), floats(2, 4, 2)]
    options = long_lists("StablehloScatter", **lists)
    yield with_body("STABLEHLO_SCATTER", "STABLEHLO_ADD", operands, 3, options)[0]


def networks():
    sliding = workloads.Sliding((2, 1), (1, 2), ((1, 0), (2, 2)))
    regions = (workloads.Region((0, 4, 0, 1), (1, 2, 6, 2), (1, -2, 1, 2)),)
    indices = np.array([[1, 0], [0, 0]])
    of_either_type = [
        lambda n, x: n.pool("average", x, 3, stride=2, padding=1, ceiling=True),
        lambda n, x: n.pad(x, [(0, 0), (1, 2), (3, 0), (0, 1)], "reflect"),
        lambda n, x: n.resize(x, (7, 3), interpolation="floor"),
        lambda n, x: n.resize(x, factor=2),
        lambda n, x: n.gather_nd(n.gather(x, indices, 1), indices[1:]),
        lambda n, x: n.views(n.transpose(x, (0, 2, 1, 3)), [(0, 1, 1, 0)], [(1, 2, 2, 3)]),
        lambda n, x: n.apply(workloads.Split(regions), x),
        lambda n, x: n.apply(workloads.Pool(workloads.Pooling.MAX, (2, 2), sliding), x),
        lambda n, x: n.batch_to_space(n.space_to_batch(x, 2, [(1, 0), (0, 0)]), 2, 1),
        lambda n, x: n.split(n.tile(n.reverse(x, [1]), (1, 2, 1, 1)), 2, 1),
    ]
    of_floats = [
        lambda n, x: n.conv(x, noise(6, 3, 2, 2), noise(6), stride=2, padding=1, groups=2),
        lambda n, x: n.conv_transpose(x, noise(3, 2, 3, 4), stride=2, padding=1, dilation=2),
        lambda n, x: n.softmax(n.matmul(n.reshape(x, (-1, 4)), noise(4, 3), noise(3))),
        lambda n, x: n.response_norm(n.l2_norm(n.instance_norm(x)), 1),
        lambda n, x: n.cumulative("sum", n.slice(x, (0, slice(4, 0, -2))), 1),
        lambda n, x: [*n.top_k(x, 2), n.argmax(x, 1), n.reduce("mean", x, (1, 2))],
        lambda n, x: n.channel_shuffle(n.depth_to_space(n.concat([x, x], -1), 2), 2),
        lambda n, x: n.roi_align(x, abs(noise(2, 4)), indices[1], (2, 3), samples=2),
        lambda n, x: n.quantize(n.clamp(x, -1, 1), q(0.1, 3), U8),
    ]
    for build in (*of_either_type, *of_floats):
        yield network(build, noise(1, 5, 6, 4))
    for build in of_either_type:
        yield network(build, noise(1, 5, 6, 4, dtype=U8), quantizations=[q(0.1, 3)])
