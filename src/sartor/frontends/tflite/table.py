"""TFLite's operators, by the names in its schema.

Their attributes are the fields of their options tables, with enumerations as names. An operator
without a table gets none, so a keyword's default is what LiteRT assumes then.
"""

from sartor.frontends.converters import Converters

operator = Converters()

# Starts the name of a node that has quantized tensors, so that no plain function ever gets them.
QUANTIZED = "quantized "
