"""`Network`, the front end for models that are built in Python, layer by layer.

Each call builds its layers at once, at example shapes, so that it can infer types and report
mistakes. The call is also recorded. A loaded model replays the recorded calls for each set of input
shapes that it meets, and `sartor.save` writes their arguments to a file.

The methods are in `layers/`, `recorder.py` records their calls, and `recording.py` replays them.
"""

from sartor.frontends.network.builder import Network
from sartor.frontends.network.tensor import Tensor

__all__ = ["Network", "Tensor"]
