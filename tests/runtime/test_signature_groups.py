"""Signatures of one TFLite file that share their variables and weights."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sartor
from sartor import frontends
from sartor.frontends.serialized.conversion import converted
from tests.frontends.harness import assert_same, floats
from tests.frontends.tflite.writer import Options, Writer
from tests.runtime.probes import one_node
from tests.runtime.test_control_flow import one, subgraph
from tests.runtime.test_state import START, add_to, handle, only, summing


def counter(is_initialised=True):
    """One signature adds to a variable, one only reads it, and one only writes it."""

    def initialise(w):
        w.operator("ASSIGN_VARIABLE", [handle(w), w.constant(START)], [])
        return []

    add = Writer()
    read, write = add.subgraph(), add.subgraph()
    if is_initialised:
        first = subgraph(add, [], initialise)
        for each in (add, read, write):
            each.operator("CALL_ONCE", [], [], Options("CallOnce", init_subgraph_index=first))
    read.outputs = [one(read, "NEG", one(read, "READ_VARIABLE", handle(read)))]
    write.operator("ASSIGN_VARIABLE", [handle(write), x := write.input("x", (3,))], [])
    write.outputs = [one(write, "NEG", x)]
    total = add_to(add, handle(add), add.input("x", (3,)))
    return add.finish([total], {"add": 0, "read": read.index, "write": write.index})


def signatures(source, keys=("add", "read", "write"), **options):
    return [sartor.load(source, signature=key, **options) for key in keys]


def value(read):
    return -only(read.run([]))


def test_signatures_are_apart_by_default():
    add, read, write = signatures(counter())
    write.run(START * 5)
    assert_same([only(add.run(START)), value(read)], [START * 2, START])


def test_a_group_shares_its_variables(backend_name):
    add, read, write = signatures(counter(), group=sartor.SignatureGroup(), backends=[backend_name])
    assert_same([value(read)], [START])
    for _ in range(3):
        write.run(START * 5)
        totals = [only(add.run(START)) for _ in range(3)]
        assert_same([*totals, value(read), value(read)], [START * n for n in (6, 7, 8, 8, 8)])
    assert_same([value(read.stream())], [START])  # a stream has a state of its own
    write.reset_state()
    assert_same([value(read), only(add.run(START))], [START, START * 2])


def test_a_signature_without_variables_resets_the_group_too():
    writer = Writer()
    read, plain = writer.subgraph(), writer.subgraph()
    read.outputs = [one(read, "NEG", one(read, "READ_VARIABLE", handle(read)))]
    plain.outputs = [one(plain, "NEG", plain.input("x", (3,)))]
    writer.operator("ASSIGN_VARIABLE", [handle(writer), x := writer.input("x", (3,))], [])
    keys = {"write": 0, "read": read.index, "plain": plain.index}
    source = writer.finish([one(writer, "NEG", x)], keys)
    write, read, plain = signatures(source, keys, group=sartor.SignatureGroup())
    write.run(START)
    assert_same([only(plain.run(START)), value(read)], [-START, START])
    plain.reset_state()
    assert_same([value(read)], [START * 0])


def test_a_model_that_joins_later_finds_the_present_values():
    group = sartor.SignatureGroup()
    sartor.load(counter(), group=group).run(START)
    assert_same([value(sartor.load(counter(), signature="read", group=group))], [START * 2])


def test_one_signature_may_fill_a_variable_for_another():
    with pytest.raises(sartor.ModelError, match="has no first value"):
        sartor.load(counter(False), signature="read")
    _, read, write = signatures(counter(False), group=sartor.SignatureGroup())
    assert_same([value(read)], [START * 0])
    write.run(START)
    assert_same([value(read)], [START])


def test_a_variable_may_take_another_shape():
    writer = Writer()
    read = writer.subgraph()
    read.outputs = [one(read, "NEG", one(read, "READ_VARIABLE", handle(read)))]
    writer.operator("ASSIGN_VARIABLE", [handle(writer), x := writer.input("x", (5,))], [])
    source = writer.finish([one(writer, "NEG", x)], {"write": 0, "read": read.index})
    read, write = signatures(source, ("read", "write"), group=sartor.SignatureGroup())
    read.run([])
    write.run(x := floats(5))
    assert_same([value(read)], [x])


def test_models_that_are_pickled_together_still_share():
    models = signatures(counter(), group=sartor.SignatureGroup())
    models[0].run(START)
    add, read, _ = pickle.loads(pickle.dumps(models))
    add.run(START)
    assert_same([value(read), value(models[1])], [START * 3, START * 2])


@pytest.mark.parametrize("cache", ["off", "cold", "warm"])
def test_a_prompt_and_a_single_row_share_one_packing(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("SARTOR_CACHE", "off" if cache == "off" else str(tmp_path))
    prefill, matrix = Writer(), floats(160, 200)
    weights = prefill.tensors[prefill.constant(matrix)]
    decode, few = prefill.subgraph(), prefill.subgraph()
    for each, rows in ((prefill, 32), (decode, 1), (few, 2)):
        each.tensors[:] = [weights]
        x, y = each.input("x", (1, rows, 200)), each.tensor(np.float32, (rows, 160))
        each.outputs = each.operator("FULLY_CONNECTED", [x, 0, -1], [y], Options("FullyConnected"))
    keys = {"prefill": 0, "decode": decode.index, "few": few.index}
    source = prefill.finish(prefill.outputs, keys)
    for _ in range(1 + (cache == "warm")):
        models = signatures(source, keys, group=sartor.SignatureGroup())
    tables = [each._engine.latest.loaded.table for each in models]
    assert len({x.ctypes.data for each in tables for _, x in each.weights if x.nbytes > 9999}) == 1
    for each in models:
        x = floats(*each.inputs[0].shape)
        np.testing.assert_allclose(only(each.run(x)), x[0] @ matrix.T, rtol=1e-4, atol=1e-4)


def test_a_group_is_for_one_tflite_file():
    group = sartor.SignatureGroup()
    sartor.load(counter(), group=group)
    with pytest.raises(sartor.InputError, match="of another file"):
        sartor.load(summing(), group=group)
    with pytest.raises(sartor.InputError, match="only a TFLite file has signatures"):
        sartor.load(one_node("Relu"), group=sartor.SignatureGroup())
    with pytest.raises(sartor.InputError, match="must be a SignatureGroup, not bool"):
        sartor.load(counter(), group=True)


def test_the_signatures_of_a_converted_file_share_too():
    source = b"".join(converted(frontends.read(counter())))
    add, read, _ = signatures(source, group=sartor.SignatureGroup())
    add.run(START)
    assert_same([value(read)], [START * 2])


def test_concurrent_runs_of_a_group_take_turns():
    group = sartor.SignatureGroup()
    *adders, read = signatures(counter(), ("add", "add", "read"), group=group)
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda add: [add.run(START) for _ in range(500)], adders)]
    assert_same([value(read)], [START * 1001])
