"""`sartor run`: what one inference gave."""
