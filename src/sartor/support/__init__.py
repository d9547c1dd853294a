"""What every other package builds on: errors, limits, the disk cache and facts about the host."""
