"""Decides where each tensor lies: inside another, in an arena, or in a caller's array."""
