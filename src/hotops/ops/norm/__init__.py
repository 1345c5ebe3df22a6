"""Batch norm, with its activation and residual."""
