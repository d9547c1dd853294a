"""Recognises files that people mistake for models, so that the error can say what they are."""

import re

# An ONNX file has no magic number. It starts with the byte 8, which none of these files does.
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
    rb"\xff\xd8\xff": "a JPEG picture",
    rb"\x89PNG": "a PNG picture",
    rb"GIF8[79]a": "a GIF picture",
    rb"RIFF....WEBP": "a WebP picture",
    rb"PK\x03\x04": "a zip archive; unpack it, or export it first if it is a PyTorch or Keras file",
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint; export it first",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; convert it first",
    rb"\x93NUMPY": "a NumPy array",
    rb"GGUF": "a GGUF file",
    rb"%PDF": "a PDF document",
    rb"....ORTM": "a file in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "a web page; the download may have failed",
    rb"[\t\n\r\x20-\x7e]+\Z": "text",
}


def is_safetensors(data: bytes) -> bool:
    """Whether the data starts as safetensors does: a 64-bit length, and then a JSON object."""
    return re.match(rb'....\0\0\0\0\{\s*"', data[:512], re.DOTALL) is not None


def foreign_kind(data: bytes) -> str | None:
    """Describes the file in words, or returns None if it is of no known kind."""
    head = data[:512]
    kinds = (kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL))
    return next(kinds, None)
