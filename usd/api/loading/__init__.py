"""Loading checkpoints, adapters and GGUF files into a `Pair`."""
