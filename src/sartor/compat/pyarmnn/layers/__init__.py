"""The converters from Arm NN's layers to calls of a `sartor.Network`, in a file for each family.

A converter takes a `LayerContext`, then the layer's inputs, and then its constants. It returns the
layer's outputs, which `conversion.py` brings to the types that the script declared. `table.py`
names the converter for each kind of layer.
"""
