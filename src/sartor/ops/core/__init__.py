"""General tensor operators: arithmetic, indexing, views, reductions and random numbers."""
