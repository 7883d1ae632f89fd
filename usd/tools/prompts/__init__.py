"""Parsers for prompt files."""

from usd.tools.prompts.reader import read_lines

__all__ = ["read_lines"]
