"""`nn.Module` replacements and attention backends."""
