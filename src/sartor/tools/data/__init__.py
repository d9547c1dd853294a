"""Reads the users' arrays, pictures and labels, and makes a model's inputs from them."""
