"""Operators on quantized tensors, and the conversions to and from them."""
