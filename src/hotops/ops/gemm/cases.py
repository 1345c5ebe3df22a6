"""The products' conformance cases and benchmark workloads."""

from hotops.ops.suites import Suite

SUITES: list[Suite] = []
