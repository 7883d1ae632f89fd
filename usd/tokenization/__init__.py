"""Chat templates, special tokens, detokenization and stop strings."""
