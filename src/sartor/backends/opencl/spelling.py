"""How OpenCL C spells types, numbers, loads and stores."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

from sartor.kernels.expr import Expr
from sartor.kernels.scalar import Scalar
from sartor.support.errors import BackendError

_TYPES = {
    Scalar.BOOL: "uchar",
    Scalar.INT8: "char",
    Scalar.UINT8: "uchar",
    Scalar.INT16: "short",
    Scalar.UINT16: "ushort",
    Scalar.INT32: "int",
    Scalar.UINT32: "uint",
    Scalar.INT64: "long",
    Scalar.UINT64: "ulong",
    Scalar.FLOAT16: "ushort",  # its bits, since `half` values need an extension
    Scalar.FLOAT32: "float",
    Scalar.INDEX: "int",
}
_WORD = 4
_MOST_LANES = 16


@dataclass(frozen=True)
class Native:
    """The payload of `Kind.NATIVE`: a function, to be called for each lane or for whole vectors."""

    function: str
    definition: str
    by_lane: bool = True


def type_name(scalar: Scalar, lanes: int = 1) -> str:
    return _TYPES[scalar] + _suffix(lanes)


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def index(value: int) -> str:
    if abs(value) >= 2**31:
        raise BackendError(f"{value} is too large for an index of 32 bits")
    return str(value)


def constant(value: Expr) -> str:
    scalar, number = value.type, value.payload
    if not scalar.is_float:
        bits = number % (1 << scalar.bits)
        return f"({type_name(scalar)}){bits}{'UL' if scalar.bits > 32 else 'U'}"
    if math.isfinite(number):
        return f"{number.hex()}f"
    return f"as_float({struct.unpack('I', struct.pack('f', number))[0]:#x}U)"


def half_conversion(target: Scalar, lanes: int) -> Native:
    """Between floats and the bits of halves. Core OpenCL has that only as loads and stores.

    The bits lie in bytes, since C lets a `half` pointer reach no other type. PoCL 3 also takes
    other types to be the same for all work-items after a barrier.
    """
    n, held = _suffix(lanes), f"uchar{2 * lanes}"
    if target is Scalar.FLOAT16:
        body = f"{held} b; vstore_half{n}_rte(x, 0, (half *)&b); return as_ushort{n}(b);"
        return Native(f"to_half{n}", f"ushort{n} to_half{n}(float{n} x) {{ {body} }}", False)
    body = f"{held} b = as_{held}(bits); return vload_half{n}(0, (const half *)&b);"
    return Native(f"from_half{n}", f"float{n} from_half{n}(ushort{n} bits) {{ {body} }}", False)


@dataclass(frozen=True)
class Access:
    """Neighbouring elements in memory. Halves are loaded and stored as their bits.

    Some compilers split `vload` into its lanes, so what is aligned moves as vectors of words.
    """

    space: str
    pointer: str
    element: Scalar
    at: str
    lanes: int = 1
    alignment: int = 1  # in bytes, as far as it is known

    @property
    def _address(self) -> str:
        return f"({self.space} {type_name(self.element)} *){self.pointer} + {self.at}"

    @property
    def _pieces(self) -> tuple[int, int]:
        """The words in all and in each aligned piece, or zeros."""
        words, piece = self.lanes * self.element.size // _WORD, self.alignment // _WORD
        gains = self.lanes > 1 and self.alignment > self.element.size
        fits = piece and 0 < words <= _MOST_LANES
        return (words, min(piece, words)) if gains and fits else (0, 0)

    def _piece(self, words: int, number: int) -> str:
        return f"(({self.space} uint{_suffix(words)} *)({self._address}))[{number}]"

    def read(self, condition: str = "") -> str:
        """Gives 0, and touches no memory, unless the condition holds."""
        (words, piece), type = self._pieces, type_name(self.element, self.lanes)
        if words:
            loaded = f"uint{_suffix(words)}"
            text = f"({loaded})({', '.join(self._piece(piece, n) for n in range(words // piece))})"
        elif self.lanes > 1:
            loaded, text = type, f"vload{self.lanes}(0, {self._address})"
        else:
            loaded, text = type, f"*({self._address})"
        text = f"({condition} ? {text} : ({loaded})(0))" if condition else text
        text = f"as_{type}({text})" if words else text
        return f"min(({type}){text}, (uchar)1)" if self.element is Scalar.BOOL else text

    def write(self, value: str) -> str:
        """One statement."""
        words, piece = self._pieces
        if not words:
            if self.lanes > 1:
                return f"vstore{self.lanes}({value}, 0, {self._address});"
            return f"*({self._address}) = {value};"
        whole = f"as_uint{_suffix(words)}({value})"
        if piece == words:
            return f"{self._piece(piece, 0)} = {whole};"
        picks = ("".join(f"{n + k:x}" for k in range(piece)) for n in range(0, words, piece))
        parts = (f"{self._piece(piece, n)} = {whole}.s{each};" for n, each in enumerate(picks))
        return f"{{ {' '.join(parts)} }}"
