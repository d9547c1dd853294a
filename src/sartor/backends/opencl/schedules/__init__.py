"""The schedules, which divide each kind of primitive among work-items."""
