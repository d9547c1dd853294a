"""Compiles a typed graph: optimises it, assigns back ends, plans memory and links programs."""
