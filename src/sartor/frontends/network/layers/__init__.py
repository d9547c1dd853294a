"""The methods of `Network` that add layers, as one mixin class for each family.

Every method has the same form. It checks and converts its arguments, defines a function `build`
from the operands' graph values to the results, and hands that to one of `Recorder`'s `_record`
methods. `build` runs again for each compilation, so whatever depends on sizes belongs
inside it. A new method also needs an entry in `serialized/vocabulary.py`, or it cannot be saved.
"""
