"""ONNX's operators, in a file for each family. Importing one puts its converters in the table."""
