"""Schedules `BlockedContract`, the product with weights of 2, 4 or 8 bits in blocks.

`plan.py` makes the choices, and `schedule.py` emits the loops. `weights.py` reads the packed
weights, and `products.py` multiplies them. Beside the words of `kernels/blocked.py`, they use:

- A *step* is one multiply-accumulate. It takes one 32-bit word of each row's source.
- A *run* is up to 32 products, which are summed exactly and then scaled into a float32 sum.
- A *tile* is a few rows by one or two panels, whose sums for a run stay in registers.
- A unit of work is a *band* of rows by a *chunk* of channels.
"""
