"""`sartor compare`: finds where two ways of running a model give different results."""
