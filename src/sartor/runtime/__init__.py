"""Loads models and runs them: `load`, `Model`, streams, the disk cache and standalone workloads."""
