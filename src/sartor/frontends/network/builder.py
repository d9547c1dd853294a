"""`Network`, which joins the families of layers into one class."""

from sartor.frontends.network.layers.elementwise import ElementwiseLayers
from sartor.frontends.network.layers.images import ImageLayers
from sartor.frontends.network.layers.indexing import IndexingLayers
from sartor.frontends.network.layers.matrices import MatrixLayers
from sartor.frontends.network.layers.movement import MovementLayers
from sartor.frontends.network.layers.normalization import NormalizationLayers
from sartor.frontends.network.layers.recurrent import RecurrentLayers
from sartor.frontends.network.layers.reductions import ReductionLayers


class Network(
    ElementwiseLayers,
    ImageLayers,
    IndexingLayers,
    MatrixLayers,
    MovementLayers,
    NormalizationLayers,
    RecurrentLayers,
    ReductionLayers,
):
    """A model that is built layer by layer, and then given to `sartor.load` or `sartor.save`.

    Each call checks its arguments and infers its result's type and shape. An array or a number may
    stand in for a tensor, and is copied. A method's `quantization` is that of its output.
    """
