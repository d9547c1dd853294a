"""What the front ends share: a file's nodes, and the importer that builds a typed graph of them."""
