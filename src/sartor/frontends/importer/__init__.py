"""The part of importing that all front ends share.

A format's reader turns a file into untyped nodes (`nodes`) and wraps them in a `FileModel`. Once
the input shapes are known, `GraphImporter` calls each node's converter (`converters`) to build a
typed graph. Converters are written with the building blocks in `compose`.
"""
