import numpy as np

from sartor import Quantization, TensorInfo


def info(*shape, dtype=np.float32, scale=None, zero_point=0):
    quantization = None if scale is None else Quantization((scale,), (zero_point,))
    return TensorInfo("", shape, np.dtype(dtype), quantization)


def executed(workload, *arrays):
    """The outputs for these inputs, in handles that the manager makes."""
    workload.configure()
    for handle, array in zip(filter(None, workload.inputs), arrays, strict=True):
        workload.manager.write(handle, array)
    return results(workload)


def results(workload):
    workload.execute()
    return [workload.manager.read(each) for each in workload.outputs]


def holding(manager, array):
    handle = manager.allocate(info(*array.shape, dtype=array.dtype))
    manager.write(handle, array)
    return handle


def own_array(manager, array):
    """A copy of `array`, of the kind that the manager's memory holds."""
    if manager.context.queue is None:
        return array.copy()
    import pyopencl.array

    return pyopencl.array.to_device(manager.context.queue, array)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
