"""`sartor inspect`: shows a model's layers, with their work, memory and back ends."""
