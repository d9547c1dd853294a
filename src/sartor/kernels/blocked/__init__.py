"""Weights that are quantized in blocks: their layout in memory, and their product."""
