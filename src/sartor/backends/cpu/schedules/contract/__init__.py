"""Schedules `Contract`, which covers convolutions and matrix products, in register tiles.

`plan.py` makes the choices, and `schedule.py` emits the loops. The files use these words:

- A *tap* is one position of the filter, and the *depth* is the input channels of a group.
- A *step* is one multiply-accumulate of a sum. It reads one *word* of the source for each pixel:
  one float, or the few neighbouring integers that a dot-product instruction takes.
- A *tile* is a few pixels by a few vectors of output channels, whose sums stay in registers.
- A *block* is the output channels of one tile.
- A *panel* is the packed weights of one block.
- A unit of work is a *band* of pixels by a *chunk* of output channels, which is whole blocks.
- A *slab* is a part of the depth of a large matrix product, as `slabs.py` explains.
- *Staging* copies a band's source into scratch, to pad it or to change its type.
- The *epilogue* is the fused arithmetic between a finished sum and its store.
"""
