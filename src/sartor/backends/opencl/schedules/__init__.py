"""The ways in which each primitive is spread over work-items."""
