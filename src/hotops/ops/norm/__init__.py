"""Batch norm, with what surrounds it: a `cat` before, and a residual, an activation and pooling after."""
