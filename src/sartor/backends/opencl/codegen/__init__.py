"""Turns a kernel's statements into OpenCL C."""
