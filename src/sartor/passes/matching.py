"""Questions that many rules ask."""

from __future__ import annotations

from sartor.ir import Layer, Shape, Value
from sartor.ir.extents import probe


def always_equal(a: Shape, b: Shape) -> bool:
    """Whether these sizes are equal for every size of the open dimensions, and not by chance.

    A rule that fires for some sizes only makes a model compile again when it meets the others.
    """
    return a == b and tuple(map(probe, a)) == tuple(map(probe, b))


def is_fixed(value: Value) -> bool:
    """Whether it is a constant that does not follow an open dimension."""
    return value.constant is not None and value.probe is None


def sole_variable(layer: Layer) -> Value | None:
    """The one input that is not a constant, if there is just one."""
    variables = {value for value in layer.inputs if value.constant is None}
    return variables.pop() if len(variables) == 1 else None
