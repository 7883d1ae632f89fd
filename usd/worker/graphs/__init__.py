"""Capture and replay of forward passes, on CUDA devices and on CPUs."""
