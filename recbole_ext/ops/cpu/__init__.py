"""Numba kernels, and the small compiler that they are written with."""
