"""`sartor inspect`: a model's layers, work and memory."""
