"""Schedules `BlockedContract`, the product with weights of 2, 4 or 8 bits in blocks.

`plan.py` makes the choices. `one_row.py` and `many_rows.py` emit the loops, and `schedule.py` has
what they share. `weights.py` reads the packed weights, and `products.py` multiplies them. Beside
the words of `kernels/blocked/`, they use these:

- A *step* is one multiply-accumulate. It takes one 32-bit word of each row's source.
- A *run* is up to 32 products, which are summed exactly and then scaled into a float32 sum.
- A *tile* is the few rows by a few panels that go through the depth together.
- A unit of work is a *band* of rows by a *chunk* of channels.
"""
