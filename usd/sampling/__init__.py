"""From logits to tokens: logits processors, the sampler and draft verification."""
