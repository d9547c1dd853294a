"""Stand-ins for other engines: a script changes its import line and nothing else."""

from sartor.compat.aliases import install

__all__ = ["install"]
