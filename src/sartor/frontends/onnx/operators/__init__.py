"""The converters for ONNX's operators, in a file for each family.

Importing a file registers its converters, and `onnx.converters` imports them all. `formulas` and
`resize_filters` hold shared helpers.
"""
