"""Any strides on any slot give what dense handles give, and touch nothing else."""

import numpy as np
import pytest

from sartor import workloads as w
from tests.graphs import assert_close
from tests.runtime.models import noise
from tests.runtime.standalone.helpers import executed, info, own_array, results

SHAPE = (2, 3, 4, 6)
X, HALF = info(*SHAPE), info(2, 3, 4, 3)
POOL = w.Pool(w.Pooling.L2, (3, 3), w.Sliding(padding=((1, 1), (1, 1))))
CASES = {
    "batch norm": (w.BatchNorm(1), [X, *[noise(3) + 2] * 4], [X], {}),
    "softmax": (w.Softmax(2), [X], [X], {}),
    "prelu": (w.PRelu(), [X, info(3, 1, 6)], [X], {}),
    "pool": (POOL, [X], [X], {}),
    "pool NCHW": (POOL, [X], [X], {"layout": "NCHW"}),
    "conv NCHW": (w.Conv(POOL.sliding), [X, noise(3, 3, 3, 3)], [X], {"layout": "NCHW"}),
    "split": (w.Split.along(SHAPE, 3, (3, 3)), [X], [HALF, HALF], {}),
    "concat": (w.Concat(3), [HALF, HALF], [X], {"activation": w.Clamp()}),
    "reshape": (w.Reshape((8, 18)), [X], [info(8, 18)], {}),
}


def _scattered(manager, shape, random):
    """A parent full of NaN, and a handle on part of it with shuffled, stepped, reversed axes."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 2, -1], len(shape))
    sizes = [shape[axis] * abs(step) + 1 for axis, step in zip(order, steps, strict=True)]
    parent = own_array(manager, np.full(sizes, np.nan, np.float32))
    part = parent[tuple(slice(1, None) for _ in sizes)][tuple(slice(None, None, s) for s in steps)]
    return manager.wrap(parent), manager.wrap(part.transpose(np.argsort(order).tolist()))


@pytest.mark.sampled(8)
@pytest.mark.parametrize(("descriptor", "inputs", "outputs", "options"), CASES.values(), ids=CASES)
def test_scattered_handles(manager, descriptor, inputs, outputs, options):
    random = np.random.default_rng(0)
    arrays = [
        noise(*x.shape, seed=n) for n, x in enumerate(inputs) if not isinstance(x, np.ndarray)
    ]
    workload = w.Workload(descriptor, inputs, outputs, manager=manager, **options)
    expected, parents = executed(workload, *arrays), []
    for slot, array in enumerate(arrays):
        _, handle = _scattered(manager, array.shape, random)
        manager.write(handle, array)
        workload.replace_input(slot, handle)
    for slot, output in enumerate(outputs):
        parent, handle = _scattered(manager, output.shape, random)
        workload.replace_output(slot, handle)
        parents.append(parent)
    for result, wanted, parent in zip(results(workload), expected, parents, strict=True):
        assert_close(result, wanted)
        assert np.isfinite(manager.read(parent)).sum() == wanted.size


def test_a_transpose_that_is_in_place_launches_nothing(manager):
    x = own_array(manager, noise(2, 3))
    workload = w.Workload(w.Transpose((1, 0)), [info(2, 3)], [info(3, 2)], manager=manager)
    workload.configure([x], [x.T])
    assert workload._binding.executable.executable.segments == []
    np.testing.assert_array_equal(*results(workload), noise(2, 3).T)
