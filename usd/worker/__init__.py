"""Model runners, with the layer replacement, self-tests and profiling that set them up."""
