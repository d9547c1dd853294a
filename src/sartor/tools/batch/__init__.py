"""`sartor batch`: runs a model on every file in a folder, and resumes after an interruption."""
