"""The TFLite front end.

A file passes through three stages, each of which needs more imports than the one before:

1. `file.py` reads what the file declares: its signatures, and its tensors' names and types.
2. `reader.py` reads a subgraph, with its weights and options, into the classes of `records.py`.
3. `importer.py` turns those records into nodes, for the converters in `operators/`.

`metadata.py` reads the pixel normalization and the labels that a file may carry. This module
imports none of them, so that a warm start pays only for the stage that it uses.
"""


def is_tflite(data: bytes) -> bool:
    """Whether the bytes start as a TFLite file does, with the schema's file identifier."""
    return data[4:8] == b"TFL3"
