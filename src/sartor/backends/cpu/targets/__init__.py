"""The processors that the cpu back end generates code for, and their instruction sets."""
