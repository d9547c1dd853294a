"""Small queries that many rewrite rules share."""

from __future__ import annotations

from sartor.ir import Array, Layer, Value


def is_fixed(value: Value) -> bool:
    """Whether it is a constant that does not follow an open dimension."""
    return value.constant is not None


def contents(value: Value) -> Array:
    """Returns a small constant's array, such as a scale. Large weights are slow to read."""
    assert value.constant is not None
    return value.constant.array()


def sole_variable(layer: Layer) -> Value | None:
    """Returns the layer's only input that is not a constant, or None if it has more or none."""
    variables = {value for value in layer.inputs if value.constant is None}
    return variables.pop() if len(variables) == 1 else None
