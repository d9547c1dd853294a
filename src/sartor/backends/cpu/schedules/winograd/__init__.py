"""Winograd's fast algorithm for 3 by 3 convolutions, and the rules for where it is safe."""
