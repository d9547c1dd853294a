"""ONNX's operators. One of another domain has that before its name, as in `com.microsoft.Gelu`.

Strings in attributes are `str`, lists are tuples, tensors are `Weights`, and element types are
names. A function is registered `since` a version only where an older one has another meaning.
"""

from sartor.frontends.converters import Converters

operator = Converters()
