"""The processors that the cpu back end generates code for, and their instruction sets.

The schedules know no instruction set by name. They read its `Isa` record, which is in `isa.py`.
`docs/internals/adding-an-instruction-set.md` gives the steps for adding one.
"""
