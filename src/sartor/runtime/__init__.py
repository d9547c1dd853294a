"""From a parsed model to programs, and the `Model` that runs them."""
