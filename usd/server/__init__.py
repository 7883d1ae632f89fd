"""The OpenAI-compatible HTTP server behind `usd serve`. Requires the `serve` extra."""
