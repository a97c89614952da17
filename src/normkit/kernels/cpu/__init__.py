"""Numba kernels with explicit vectors, run on torch's thread pool."""
