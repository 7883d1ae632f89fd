"""The lowest layer: requests, draft trees, random numbers and platform helpers."""
