"""`sartor tune`: times OpenCL kernels for a model's layers, and caches the fastest."""
