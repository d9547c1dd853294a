"""`sartor convert`: writes a TFLite or ONNX model as a .sartor file."""
