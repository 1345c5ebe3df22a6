"""Launching, layouts and device facts: the only place that uses private Triton or PyTorch names."""
