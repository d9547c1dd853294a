"""Writes the folder of an export. `templates/` has the fixed parts of its text files."""
