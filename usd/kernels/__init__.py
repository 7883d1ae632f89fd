"""Device-specific kernels: Numba on a CPU, Triton on a GPU, and their PyTorch reference."""
