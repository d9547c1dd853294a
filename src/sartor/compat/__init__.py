"""Stand-ins for other engines: a script changes its import line and nothing else."""
