"""Prints a kernel as OpenCL C 1.2.

Every operation gets a line and a typed name of its own, so C's promotions never reach the next
one. A boolean is a uchar that holds 0 or 1, in vectors too.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sartor.backends.opencl.grid import ITEM, SCRATCH, Kernel
from sartor.kernels.builder import Assign, Declare, Evaluate, If, Loop, Statement, While
from sartor.kernels.expr import Expr, Kind, known, linear
from sartor.kernels.generalise import pointer_parameter, size_parameter
from sartor.kernels.rewrite import active_lanes, split_lanes
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store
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
    Scalar.FLOAT16: "half",
    Scalar.FLOAT32: "float",
    Scalar.INDEX: "int",
    Scalar.POINTER: "__global uchar *",
}
_WRAPPING = {Kind.ADD: "+", Kind.SUB: "-", Kind.MUL: "*", Kind.SHL: "<<"}
_COMPARISONS = {Kind.LT: "<", Kind.LE: "<=", Kind.EQ: "==", Kind.NE: "!="}
_TEMPLATES = {
    **{kind: f"{{0}} {sign} {{1}}" for kind, sign in _WRAPPING.items()},
    Kind.DIV: "{0} / {1}",
    Kind.REM: "{0} % {1}",
    Kind.MIN: "{1} < {0} ? {1} : {0}",
    Kind.MAX: "{1} > {0} ? {1} : {0}",
    Kind.FMA: "MULTIPLY_ADD({0}, {1}, {2})",
    Kind.AND: "{0} & {1}",
    Kind.OR: "{0} | {1}",
    Kind.XOR: "{0} ^ {1}",
    Kind.SHR: "{0} >> {1}",
    Kind.SELECT: "{0} ? {1} : {2}",
    Kind.SQRT: "sqrt({0})",
    Kind.FLOOR: "floor({0})",
    Kind.ROUND: "rint({0})",
    Kind.CAST: "convert_{type}({0})",
    Kind.BITCAST: "as_{type}({0})",
    Kind.BROADCAST: "({type})({0})",
    Kind.ADVANCE: "{0} + {1}",
}


def preamble(has_fma: bool) -> str:
    """Only FMA may be fused. NVIDIA would fuse other products too, and so change exact results."""
    multiply_add = "fma(a, b, c)" if has_fma else "((a) * (b) + (c))"
    return f"#pragma OPENCL FP_CONTRACT OFF\n#define MULTIPLY_ADD(a, b, c) {multiply_add}\n"


@dataclass(frozen=True)
class Native:
    """The payload of `Kind.NATIVE`: a function of scalars, to be called for each lane."""

    function: str
    definition: str


@dataclass(frozen=True)
class Source:
    """A kernel function. Its parameters are, in order:

    the count of work-items; a buffer and a byte offset for each pointer; each size; scratch, if it
    has any; and, if it `checks`, an error word and the code to leave there.
    """

    text: str
    checks: bool


def print_kernel(kernel: Kernel, name: str, pointers: int, sizes: int, address_bits: int) -> Source:
    printer = _Printer()
    printer.statements(kernel.body)
    parameters = ["uint items"]
    opening = [
        "const uint number = get_global_id(1) * get_global_size(0) + get_global_id(0);",
        "if (number >= items) return;",
        f"const int {ITEM} = number;",
    ]
    for each in range(pointers):
        offset = "ulong" if address_bits == 64 else "uint"
        parameters.append(f"__global uchar *buffer{each}, {offset} offset{each}")
        opening.append(f"__global uchar *{pointer_parameter(each)} = buffer{each} + offset{each};")
    parameters += [f"int {size_parameter(each)}" for each in range(sizes)]
    if known(kernel.scratch_bytes) != 0:
        parameters.append(f"__global uchar *{SCRATCH}")
    if printer.checks:
        parameters.append("__global int *error, int code")
    body = "".join(f"  {line}\n" for line in (*opening, *printer.lines))
    text = f"__kernel void {name}({', '.join(parameters)}) {{\n{body}}}\n"
    return Source("".join(map(_once, printer.natives)) + text, printer.checks)


def _once(native: Native) -> str:
    """The kernels of one program may each bring the same function."""
    flag = f"HAS_{native.function}"
    return f"#ifndef {flag}\n#define {flag}\n{native.definition}\n#endif\n"


def _type(scalar: Scalar, lanes: int = 1) -> str:
    return _TYPES[scalar] + (str(lanes) if lanes > 1 else "")


def _index(value: int) -> str:
    if abs(value) >= 2**31:
        raise BackendError(f"{value} is too large for an index of 32 bits")
    return str(value)


def _constant(value: Expr) -> str:
    scalar, number = value.type, value.payload
    if not scalar.is_float:
        return f"({_type(scalar)}){number % (1 << scalar.bits)}{'UL' if scalar.bits > 32 else 'U'}"
    if math.isfinite(number):
        return f"{number.hex()}f"
    return f"as_float({struct.unpack('I', struct.pack('f', number))[0]:#x}U)"


def _read(element: Scalar, lanes: int, address: str) -> str:
    if element is Scalar.FLOAT16:
        return f"vload_half{lanes if lanes > 1 else ''}(0, {address})"
    text = f"vload{lanes}(0, {address})" if lanes > 1 else f"*({address})"
    return f"min({text}, (uchar)1)" if element is Scalar.BOOL else text


def _write(element: Scalar, lanes: int, address: str, value: str) -> str:
    if element is Scalar.FLOAT16:
        return f"vstore_half{lanes if lanes > 1 else ''}_rte({value}, 0, {address});"
    return f"vstore{lanes}({value}, 0, {address});" if lanes > 1 else f"*({address}) = {value};"


def _all(*conditions: str) -> str:
    """The conditions together. The empty string always holds."""
    return " && ".join(filter(None, conditions))


def _or_zero(condition: str, text: str, type: str) -> str:
    return f"({condition} ? {text} : ({type})(0))" if condition else text


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.checks = False
        self.natives: dict[Native, None] = {}
        self._names: ChainMap[Expr, str] = ChainMap()  # a map for each open block
        self._fleeting: dict[Expr, str] = {}  # names of mutable values, good for one statement
        self._numbers = itertools.count()

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self._fleeting = {}
            match statement:
                case Evaluate(value):
                    self._value(value)
                case Declare(name, value):
                    self._line(f"{_type(name.type, name.lanes)} {name} = {self._value(value)};")
                case Assign(name, value):
                    self._line(f"{name} = {self._value(value)};")
                case Store():
                    self._store(statement)
                case Loop(i, start, stop, step, inner):
                    first, end, stride = map(self._value, (start, stop, step))
                    with self._block(f"for (int {i} = {first}; {i} < {end}; {i} += {stride})"):
                        self.statements(inner)
                case While(condition, inner):
                    with self._block("for (;;)"):
                        self._line(f"if (!{self._value(condition)}) break;")
                        self.statements(inner)
                case If(condition, inner, otherwise):
                    with self._block(f"if ({self._value(condition)})"):
                        self.statements(inner)
                    if otherwise:
                        with self._block("else"):
                            self.statements(otherwise)

    def _line(self, text: str) -> None:
        self.lines.append("  " * (len(self._names.maps) - 1) + text)

    @contextmanager
    def _block(self, heading: str) -> Iterator[None]:
        self._line(f"{heading} {{")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._line("}")

    def _value(self, value: Expr) -> str:
        """A name or a literal, after whatever lines it takes to compute it."""
        if value.kind is Kind.SYMBOL:
            return str(value)
        if value.kind is Kind.CONSTANT:
            return _constant(value)
        if value.kind is Kind.SUM and not value.args:
            return _index(value.payload[0])
        names = self._fleeting if value.mutable else self._names
        if value not in names:
            text = self._operation(value)
            names[value] = f"t{next(self._numbers)}"
            self._line(f"{_type(value.type, value.lanes)} {names[value]} = {text};")
        return names[value]

    def _lane(self, value: Expr, number: int) -> str:
        if value.kind is Kind.BROADCAST:
            return self._value(value.args[0])
        return self._value(value) + (f".s{number:x}" if value.lanes > 1 else "")

    def _operation(self, value: Expr) -> str:
        kind, scalar, lanes = value.kind, value.type, value.lanes
        type = _type(scalar, lanes)
        match kind:
            case Kind.LOAD:
                return self._load(value)
            case Kind.CHECK:
                return self._check(value)
            case Kind.NATIVE:
                self.natives[value.payload] = None
                by_lane = (", ".join(self._lane(a, n) for a in value.args) for n in range(lanes))
                return f"({type})({', '.join(f'{value.payload.function}({a})' for a in by_lane)})"
            case Kind.LANE:
                return f"({type})({', '.join(map(str, range(lanes)))})"
            case Kind.SHUFFLE:
                places = (divmod(pick, value.args[0].lanes) for pick in value.payload)
                return f"({type})({', '.join(self._lane(value.args[a], n) for a, n in places)})"
            case Kind.SUM:
                terms, constant = linear(value)
                parts = [
                    self._value(term) + (f" * {_index(factor)}" if factor != 1 else "")
                    for term, factor in terms.items()
                ]
                return " + ".join([*parts, _index(constant)] if constant else parts)

        if kind is Kind.ROUNDING_SHIFT:
            return self._value(value.args[-1])
        args = [self._value(each) for each in value.args]
        if kind in _COMPARISONS:
            test = f"{args[0]} {_COMPARISONS[kind]} {args[1]}"
            return f"convert_{type}(-({test}))" if lanes > 1 else test  # a true lane is -1
        if kind in _WRAPPING and not scalar.is_float and scalar is not Scalar.INDEX:
            # Signed overflow is undefined, and C makes even two ushorts signed to multiply them.
            wide = _type(Scalar.UINT64 if scalar.bits > 32 else Scalar.UINT32, lanes)
            left, right = (f"convert_{wide}({each})" for each in args)
            return f"convert_{type}({left} {_WRAPPING[kind]} {right})"
        if kind is Kind.HIGH_PRODUCT:
            # The product's two words, since 64-bit integers are optional on small devices.
            word = _type(Scalar.UINT32, lanes)
            high = f"as_{word}(mul_hi({args[0]}, {args[1]}))"
            low = f"as_{word}({args[0]}) * as_{word}({args[1]})"
            return f"as_{type}(({high} << 1) + ((({low} >> 30) + 1) >> 1))"
        if kind is Kind.SELECT and lanes > 1:
            # A vector condition is the sign bits of lanes as wide as those that it picks from.
            mask = Scalar.INT32 if scalar is Scalar.INDEX else Scalar(f"int{scalar.bits}")
            args[0] = f"-convert_{_type(mask, lanes)}({args[0]})"
        return _TEMPLATES[kind].format(*args, type=type)

    def _is_active(self, vector: Expr, number: int) -> str:
        """The condition for this lane to touch memory."""
        active = active_lanes(vector)
        always = vector.lanes == 1 or (known(active) or 0) > number
        return "" if always else f"{number} < {self._value(active)}"

    def _address(self, pointer: Expr, element: Scalar, at: str) -> str:
        return f"(__global {_TYPES[element]} *){self._value(pointer)} + {at}"

    def _start(self, pointer: Expr, element: Scalar, at: Expr) -> str | None:
        """The address of the first lane, if the others follow it in memory."""
        first, step = split_lanes(at) or (at, None)
        if at.lanes > 1 and step != 1:
            return None
        return self._address(pointer, element, self._value(first))

    def _load(self, load: Expr) -> str:
        (pointer, at, guard), element, lanes = load.args, load.payload, load.lanes
        type = _type(load.type, lanes)

        def gathered() -> str:
            parts = []
            for number in range(lanes):
                allowed = "" if known(guard) else self._lane(guard, number)
                text = _read(element, 1, self._address(pointer, element, self._lane(at, number)))
                wanted = _all(self._is_active(load, number), allowed)
                parts.append(_or_zero(wanted, text, _type(load.type)))
            return f"({type})({', '.join(parts)})"

        start = self._start(pointer, element, at) if guard.lanes == 1 else None
        if start is None:
            return gathered()
        allowed = "" if known(guard) else self._value(guard)
        whole = _or_zero(allowed, _read(element, lanes, start), type)
        is_full = self._is_active(load, lanes - 1)
        return f"{is_full} ? {whole} : {gathered()}" if is_full else whole

    def _store(self, store: Store) -> None:
        pointer, element, at, lanes = store.pointer, store.element, store.at, store.at.lanes
        value, is_full = self._value(store.value), self._is_active(at, lanes - 1)
        start = self._start(pointer, element, at)
        if start is not None and not is_full:
            self._line(_write(element, lanes, start, value))
            return
        scattered = []
        for number in range(lanes):
            address = self._address(pointer, element, self._lane(at, number))
            text = _write(element, 1, address, self._lane(store.value, number))
            active = self._is_active(at, number)
            scattered.append(f"if ({active}) {text}" if active else text)
        if start is not None:
            self._line(f"if ({is_full}) {_write(element, lanes, start, value)}")
        with self._block("" if start is None else "else"):
            for line in scattered:
                self._line(line)

    def _check(self, check: Expr) -> str:
        self.checks = True
        condition, value = check.args
        for number in range(condition.lanes):
            failed = _all(self._is_active(check, number), f"!{self._lane(condition, number)}")
            self._line(f"if ({failed}) atomic_cmpxchg(error, 0, code);")
        return self._value(value)
