"""Winograd's fast algorithm for 3 by 3 convolutions, and the rules for where it is safe.

The literature calls its square of outputs a tile. Here that is a *patch*, since a tile is a block
of registers. A *point* is one element of a transformed patch. For the other words, see
`contract/__init__.py`.
"""
