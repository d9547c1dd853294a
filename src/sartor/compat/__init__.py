"""Stand-ins for the Python interfaces of other engines.

A script moves to Sartor by changing its import line, or by calling `install` before that import.
"""

from sartor.compat.aliases import install

__all__ = ["install"]
