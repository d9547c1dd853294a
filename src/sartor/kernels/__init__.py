"""The language that kernels are written in. It knows no operator and no device."""
