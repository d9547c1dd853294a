"""Workloads that callers make and run on their own."""
