"""Decides what a library must hold, and compiles it.

A loaded model compiles another executable when a run fails a guard. A library cannot, so
`variants.py` rehearses runs of many sizes in advance, and compiles what those would.
"""
