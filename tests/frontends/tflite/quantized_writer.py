"""TFLite files of one operator on quantized tensors."""

from dataclasses import dataclass, replace

import numpy as np

from sartor import Quantization
from tests.frontends.tflite.writer import Options, Writer

I8, U8, I16, I32, I64, F32 = np.int8, np.uint8, np.int16, np.int32, np.int64, np.float32
random = np.random.default_rng(0)


@dataclass(frozen=True)
class Tensor:
    """An input, or what the file stores. As an output only its type and quantization count."""

    array: np.ndarray
    quantization: Quantization | None = None
    is_stored: bool = False

    @property
    def stored(self):
        return replace(self, is_stored=True)

    @property
    def declared_shape(self):
        """For an output: none, unless its scales follow an axis."""
        return self.array.shape if self.quantization and self.quantization.axis is not None else ()

    def holding(self, values):
        return replace(self, array=np.asarray(values, self.array.dtype))

    def shaped(self, *shape):
        return self.holding(self.array.reshape(shape))


def noise(dtype, *shape):
    """Over the whole range of the type, with many values at its two ends."""
    limits = np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, endpoint=True)
    ends = random.choice([limits.min, limits.max], shape)
    return np.where(random.random(shape) < 0.1, ends, values).astype(dtype)


def on_grid(dtype, span, offset=0, shape=()):
    """Noise on a grid `span` wide, whose zero lies `offset` from the middle if the type allows."""
    limits = np.iinfo(dtype)
    zero_point = limits.min + 128 + offset if limits.bits == 8 else 0
    quantization = Quantization((float(F32(span / 2**limits.bits)),), (zero_point,))
    return Tensor(noise(dtype, *shape), quantization)


def every(dtype, span, offset=0):
    """Each value of the type."""
    limits = np.iinfo(dtype)
    return on_grid(dtype, span, offset).holding(np.arange(limits.min, limits.max + 1))


def plain(values, dtype=I32):
    return Tensor(np.asarray(values, dtype), is_stored=True)


def reals(*shape, middle=0):
    return Tensor(random.normal(middle, 2, shape).astype(F32))


@dataclass
class Case:
    name: str
    operands: list  # None is an input that is left out
    outputs: list
    options: Options | dict | None = None

    def __str__(self):
        return "-".join([self.name, *(each.array.dtype.name for each in self.operands if each)])

    def write(self, edit=lambda writer: None):
        """The file, and its inputs. Tensors are named x0, x1... and y0, y1..."""
        writer, inputs = Writer(), []
        for number, operand in enumerate(self.operands):
            if operand is None:
                inputs.append(-1)
                continue
            array, details = operand.array, {"quantization": operand.quantization}
            if operand.is_stored:
                inputs.append(writer.constant(array, name=f"x{number}", **details))
            else:
                inputs.append(writer.input(f"x{number}", array.shape, array.dtype, **details))
        outputs = [
            writer.tensor(
                y.array.dtype, y.declared_shape, f"y{number}", quantization=y.quantization
            )
            for number, y in enumerate(self.outputs)
        ]
        version = 3 if self.name == "BROADCAST_TO" else 1
        writer.operator(self.name, inputs, outputs, self.options, version)
        arrays = [each.array for each in self.operands if each and not each.is_stored]
        edit(writer)
        return writer.finish(outputs), arrays
