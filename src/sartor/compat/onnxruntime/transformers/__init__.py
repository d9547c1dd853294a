"""The part of `onnxruntime.transformers` that libraries need to run a model."""
