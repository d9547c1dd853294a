"""Chooses among the kernels for a primitive, by a cost model or by timing them."""
