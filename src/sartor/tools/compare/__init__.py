"""`sartor compare`: where two ways to run a model differ."""
