"""`sartor cache`: shows or clears the disk cache."""
