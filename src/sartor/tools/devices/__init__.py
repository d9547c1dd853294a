"""`sartor devices`: the back ends and devices at hand, and why one is missing."""
