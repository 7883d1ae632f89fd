"""The entry points, `Pair` and `generate`, with their input and output processing."""
