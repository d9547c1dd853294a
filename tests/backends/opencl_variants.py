"""The OpenCL back end as it is on other devices, and with choices that it would seldom make."""

import os
import random
import re
from dataclasses import dataclass, replace

from sartor.backends.contract import Options
from sartor.backends.opencl import OpenClBackend
from sartor.backends.opencl.compiler import Compiler
from sartor.backends.opencl.contract.tiling import ContractProblem
from sartor.backends.opencl.instructions import Form, Instruction
from sartor.backends.opencl.menu import ranked
from sartor.backends.opencl.traits import Family, Traits
from sartor.backends.opencl.tuner import Tuner
from tests.targets import start_or_skip

DOT = "int4 p = convert_int4(as_char4(a)) * convert_int4(as_char4(b));"
# The two finite halves in a word. Some drivers take minutes to build as many `vload_half`s.
_FLOATS = "(as_float2((int2)({0} << 16, {0}) >> 3 & (int)0x8FFFE000) * 0x1p112f)"
_PRODUCTS = {
    Form.BYTE_MATRIX: "int4 p = convert_int4(as_char4(x)) * convert_int4(as_char4(y));"
    " sums[n] += p.x + p.y + p.z + p.w;",
    Form.HALF_MATRIX: f"float2 p = {_FLOATS.format('x')} * {_FLOATS.format('y')};"
    " sums[n] += p.x + p.y;",
}


def _matrix(form):
    """By the fragment layouts of `mma.m16n8k16` and `mma.m16n8k32` in the PTX manual."""
    scalar = form.types[2][:-1]
    return f"""
        int own = get_local_id(0), g = own % 32 / 4, t = own % 4;
        __local int *warp = exchange + own / 32 * 32 * 6;
        vstore4(a, 0, exchange + own * 6);
        vstore2(b, 0, exchange + own * 6 + 4);
        barrier(CLK_LOCAL_MEM_FENCE);
        {scalar} sums[4] = {{total.x, total.y, total.z, total.w}};
        for (int n = 0; n < 4; n++) for (int k = 0; k < 8; k++) {{
          int x = warp[(g * 4 + k % 4) * 6 + k / 4 * 2 + n / 2];
          int y = warp[((2 * t + n % 2) * 4 + k % 4) * 6 + 4 + k / 4];
          {_PRODUCTS[form]}
        }}
        barrier(CLK_LOCAL_MEM_FENCE);
        return vload4(0, sums);"""


# Plain C for each form of instruction, for the devices that have none.
STAND_INS = {
    Form.DOT: f"{DOT} return (uint)total + p.x + p.y + p.z + p.w;",
    Form.PAIR: f"float2 sum = {_FLOATS.format('a')} * {_FLOATS.format('b')}"
    f" + {_FLOATS.format('total')}; uint2 bits = as_uint2(sum * 0x1p-112f);"
    " bits = bits >> 16 & 0x8000 | min((bits & INT_MAX) + 0x1000 >> 13, 0x7C00U);"
    " return bits.x | bits.y << 16;",
    **{form: _matrix(form) for form in _PRODUCTS},
}


def stand_in(form):
    return Instruction("warp" if form.is_matrix else "plain", form, "", STAND_INS[form])


def with_exchange(text):
    """Gives the stand-in for a matrix instruction the local memory that only a kernel can have."""
    if "multiply_warp" not in text:
        return text
    text = re.sub(r"multiply_warp\((?!int4 a)", "multiply_warp(exchange, ", text)
    text = text.replace("multiply_warp(int4 a", "multiply_warp(__local int *exchange, int4 a")
    return re.sub(r"(__kernel .*\{\n)", r"\1__local int exchange[128 * 6];\n", text)


class _Compiler(Compiler):
    def __init__(self, memory, traits, forms):
        super().__init__(memory, traits)
        self._forms, program = forms, self._builds.program
        self._builds.program = lambda text: program(with_exchange(text))

    def instruction(self, form):
        return (super().instruction(form) or stand_in(form)) if form in self._forms else None


class _Drawing:
    """In place of the tuner: it draws among the choices, the same way in every run."""

    def __init__(self, traits, is_staged, is_split):
        self._traits, self._wanted = traits, (is_staged, is_split)

    def schedules(self, menu, trials):
        problem = menu.problem.sized(int)
        chance = random.Random(f"{problem} {self._wanted}")
        if not isinstance(problem, ContractProblem):
            return menu.schedules(chance.choice(ranked(problem, self._traits)))
        if chance.random() < 0.3:  # the tilings of a larger layer must be right too
            problem = replace(problem, pixels=problem.pixels * 200, channels=problem.channels * 2)
        choices = problem.choices(self._traits)
        wanted = [each for each in choices if (each.is_staged, each.slices > 1) == self._wanted]
        return menu.schedules(chance.choice(wanted or choices))


@dataclass(frozen=True)
class Variant:
    name: str
    family: Family | None = Family.DESKTOP  # None leaves the back end as it is
    group_limit: int = 512
    forms: tuple[Form, ...] = ()
    precision: str = "single"
    drawn: tuple[bool, bool] | None = None  # whether its contractions are staged, and split

    def start(self):
        device = start_or_skip("opencl").memory.device
        backend = OpenClBackend(Options(precision=self.precision))
        assert os.environ.get("SARTOR_NEEDS_DRIVER", "") in backend.description
        if self.family is None:
            return backend
        limit = min(self.group_limit, device.native.max_work_group_size)
        local_bytes = min(backend.traits.local_bytes, device.native.local_mem_size - 4096)
        if any(form.is_matrix and not backend.compiler.instruction(form) for form in self.forms):
            limit = min(limit, 128)
        else:
            local_bytes = backend.traits.local_bytes
        units = 8 if self.family is Family.MOBILE else 132
        traits = backend.traits = Traits(self.family, units, limit, local_bytes)
        backend.compiler = _Compiler(backend.memory, traits, self.forms)
        backend.tuner = _Drawing(traits, *self.drawn) if self.drawn else Tuner(device, traits, None)
        return backend


_WORDS, _MATRICES = (Form.DOT, Form.PAIR), tuple(Form)
_LOOPS = {
    "direct": (False, False),
    "split": (False, True),
    "staged": (True, False),
    "staged-split": (True, True),
}
_STEPS = [
    Variant("fma"),
    Variant("words", forms=_WORDS, precision="half"),
    Variant("matrix", forms=_MATRICES, precision="half"),
]
VARIANTS = [
    Variant("own", None),
    Variant("desktop", forms=(Form.DOT,)),
    Variant("mobile", Family.MOBILE, 64, (Form.DOT,)),
    Variant("mobile-half", Family.MOBILE, 64, precision="half"),
    *(
        replace(step, name=f"{step.name}-{name}{suffix}", drawn=drawn, group_limit=limit)
        for step in _STEPS
        for name, drawn in _LOOPS.items()
        for suffix, limit in (("", 512), ("-64", 64))
    ),
]
