"""The graph's operators. Each class holds its attributes, shape rule, reference and lowering.

`base` has the classes to derive a new operator from. `core`, `nn` and `quantized` have a file for
each family. `lowering` turns a layer into primitives, and `fused` does so for several at once.
`catalogue` lists the operators that this package gives by name, as in `ops.Conv`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sartor.ops.catalogue import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Imports the operators when one is first named, since a warm start needs few of them."""
        if not (name[0].isupper() or name == "__all__"):
            raise AttributeError(f"module 'sartor.ops' has no attribute {name!r}")
        return getattr(importlib.import_module("sartor.ops.catalogue"), name)
