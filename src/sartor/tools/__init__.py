"""The work of the `sartor` subcommands, in a folder for each. Their flags are in `sartor.cli`.

In most folders, `report.py` works out the result and `render.py` prints it as text. `data` and the
modules at this level are shared by several subcommands.
"""
