"""The functions behind the commands: benchmarks, checks, batch inference and distillation."""
