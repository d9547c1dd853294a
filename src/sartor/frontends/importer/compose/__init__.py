"""Operations on values that every front end needs, each made of a few graph operators.

Axes may be negative here. Sizes go through plain int arithmetic only, so that `Open` ones stay so.
"""
