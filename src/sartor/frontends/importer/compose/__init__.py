"""Building blocks for converters. Each function adds a few graph operators and returns the result.

Axes may be negative here. Sizes go through plain Python arithmetic only, because `int()` and NumPy
would pin a symbolic size to its example.
"""
