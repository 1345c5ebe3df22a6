"""Grouped and depthwise convolution."""
