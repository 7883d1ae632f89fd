"""KV cache tensors, slot allocation and the prefix cache."""
