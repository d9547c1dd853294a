"""The work of `sartor export`."""
