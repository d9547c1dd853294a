"""The methods of `Network` for matrix products, determinants and Fourier transforms."""

from __future__ import annotations

from sartor import ops
from sartor.frontends.importer.compose import signals
from sartor.frontends.importer.compose.shapes import squeeze, unsqueeze
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recorder import Recorder, layer
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, Value
from sartor.ops.base import require


class MatrixLayers(Recorder):
    @layer
    def matmul(
        self,
        a: Operand,
        b: Operand,
        bias: Operand | None = None,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Computes `a @ b` as NumPy does, and adds the bias, which has one entry per column."""
        row, column = self._rank(a) == 1, self._rank(b) == 1
        by_channel = isinstance(b, Tensor) and b.quantization and b.quantization.axis is not None
        by_row = isinstance(a, Tensor) and a.quantization and a.quantization.axis is not None
        require(not (row and by_row) and not (column and by_channel), "a vector takes one scale")

        def build(a: Value, b: Value, *bias: Value) -> Value:
            a, b = unsqueeze(a, [0]) if row else a, unsqueeze(b, [1]) if column else b
            (product,) = apply_operator(ops.MatMul(), [a, b, *bias], quantization)
            return squeeze(product, [-2] * row + [-1] * column)

        return self._record(build, a, b, *([] if bias is None else [bias]))

    @layer
    def determinant(self, x: Operand, *, name: str | None = None) -> Tensor:
        """Computes the determinant of each matrix in the last two axes."""
        return self._record_operator(ops.Determinant(), None, x)

    @layer
    def fourier(
        self,
        x: Operand,
        axis: int = -2,
        *,
        inverse: bool = False,
        onesided: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Computes the discrete Fourier transform along `axis`.

        The last axis of `x` holds the real part and, if it has size 2, the imaginary part.
        """
        along, back, half = self._axis(x, axis), bool(inverse), bool(onesided)
        return self._record(lambda x: signals.fourier(x, along, inverse=back, onesided=half), x)
