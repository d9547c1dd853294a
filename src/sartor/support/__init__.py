"""What every other package leans on: errors and facts about the machine."""
