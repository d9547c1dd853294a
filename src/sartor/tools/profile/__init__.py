"""`sartor profile`: the time of each layer, against the device's roofline."""
