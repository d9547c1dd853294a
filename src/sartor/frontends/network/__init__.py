"""Networks that are built layer by layer.

Each call is worked out at once, to infer its shapes and report its mistakes, and is recorded, to be
played again for the shapes that a loaded model meets.
"""

from sartor.frontends.network.builder import Network
from sartor.frontends.network.tensor import Tensor

__all__ = ["Network", "Tensor"]
