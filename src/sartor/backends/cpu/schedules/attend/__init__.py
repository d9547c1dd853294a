"""Schedules `Attend`, with the running softmax that `kernels/attention/softmax.py` describes.

- `plan.py` divides the work, and shares each run's queries between the two kernels.
- `many_queries.py` gives each vector lane a query, and `tiles.py` has its two matrix products.
- `staging.py` copies a block of keys or values to scratch for it.
- `masking.py` finds the keys that a tile of those queries can skip, and masks the others.
- `few_queries.py` serves a decoder's steps. It reads the keys and values where they lie, with the
  products of `few_rows.py`.
- `common.py` has what both kernels need.
"""
