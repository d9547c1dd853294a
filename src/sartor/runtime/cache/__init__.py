"""What a model keeps in the disk cache, so that a later load need not parse or compile it."""
