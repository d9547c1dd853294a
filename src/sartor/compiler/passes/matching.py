"""Questions that many rules ask."""

from __future__ import annotations

from sartor.ir import Array, Layer, Value


def is_fixed(value: Value) -> bool:
    """Whether it is a constant that does not follow an open dimension."""
    return value.constant is not None and value.probe is None


def contents(value: Value) -> Array:
    """For a small constant, such as a scale. Reading weights would slow each new shape down."""
    assert value.constant is not None
    return value.constant.array()


def sole_variable(layer: Layer) -> Value | None:
    """The one input that is not a constant, if there is just one."""
    variables = {value for value in layer.inputs if value.constant is None}
    return variables.pop() if len(variables) == 1 else None
