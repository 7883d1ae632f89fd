"""Distillation of a target into its drafter, on the user's prompts."""

from usd.tools.adapt.run import DistillationResult, EvalMetrics, adapt

__all__ = ["DistillationResult", "EvalMetrics", "adapt"]
