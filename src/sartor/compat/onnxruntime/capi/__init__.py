"""The modules in which programs find ONNX Runtime's exceptions and classes."""
