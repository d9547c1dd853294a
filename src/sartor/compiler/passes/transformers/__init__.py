"""The rules and passes for patterns that are typical of transformers."""
