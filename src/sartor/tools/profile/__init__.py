"""`sartor profile`: times each layer, and compares it with the device's roofline."""
