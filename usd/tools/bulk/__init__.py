"""Resumable batch inference, from a list of prompts to a JSON Lines file."""

__lazy_modules__ = ["usd.tools.bulk.run"]  # The command line's help needs no torch.

from usd.tools.bulk.run import BulkSummary, generate_file

__all__ = ["BulkSummary", "generate_file"]
