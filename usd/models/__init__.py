"""Inspection and copying of transformers models: limits, signatures, hooks and fingerprints."""
