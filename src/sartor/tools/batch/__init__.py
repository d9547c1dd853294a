"""The parts of `sartor batch`."""
