"""Operators on quantized tensors, and the conversions to and from them.

Those that work in integers alone follow LiteRT's reference kernels bit for bit, which is why the
order of their roundings matters. `quantize` has the ones that go through float32.
"""
