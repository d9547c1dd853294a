"""Networks that are built layer by layer."""
