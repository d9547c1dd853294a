"""Runs compiled kernels: the step table, the native loop over it, and the thread pool."""
