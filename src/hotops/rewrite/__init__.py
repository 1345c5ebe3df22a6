"""Captures a model's graph and puts hotops' operators into it."""
