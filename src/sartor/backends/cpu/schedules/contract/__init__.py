"""The schedule for `Contract`: convolutions and matrix products, in register tiles."""
