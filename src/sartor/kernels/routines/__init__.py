"""The `Routine` primitive for sequential work, and the parts that operators' routines share."""
