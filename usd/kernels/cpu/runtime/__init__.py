"""Compiling and launching Numba kernels, and the SIMD layer that they are written in."""
