"""The language that kernels are written in. It knows no operator and no device.

- `scalar`, `expr` and `rewrite` define expressions, and `tensor` turns indexing into loads.
- `primitives` has the five computations that operators lower to, and `simplify` merges their axes.
- `builder` has the statements with which a back end's schedule writes a primitive's loops.
- `generalise` and `fingerprint` let layers share a kernel, and let the cache find it again.
- `maths`, `powers`, `trigonometry`, `fixed_point`, `summation` and `bounds` are the numerics.
"""
