"""Proposers, the candidate tree, and the speculation policy with its cost model."""
