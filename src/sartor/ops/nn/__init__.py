"""The layers of neural networks: convolution, pooling, normalization, resizing and recurrence."""
