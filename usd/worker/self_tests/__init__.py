"""Start-up comparisons of each fast path with the user's unmodified model."""
