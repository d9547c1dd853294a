"""`sartor devices`: lists the back ends and devices, and says why any is missing."""
