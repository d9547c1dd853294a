"""The ONNX importer.

`reader` parses a file into nodes, and `converters` finds the converter for each node. The
converters themselves are in `operators`, in a file for each family.

The `onnx` package takes a second to import, so it is imported only for the few models that need
it. This file imports nothing, because a warm start needs only `metadata`.
"""
