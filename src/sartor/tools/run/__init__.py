"""`sartor run`: runs a model once, and shows or saves its outputs."""
