"""Suppression's conformance cases. It has no workloads, as torchvision's call cannot be captured and timed."""

from importlib.util import find_spec

import torch

from hotops.ops.core.suites import FP32, Case, Maker, Suite
from hotops.ops.nms import NMS
from hotops.tuner.arguments import Arguments


def _scattered(count: int, threshold: float, cross_compile: bool = False) -> Case:
    return Case(
        f"{count} boxes", lambda make: NMS.made_realistic((make.normal(count, 4), threshold)), FP32, cross_compile
    )


def _chain(make: Maker) -> Arguments:
    """Each overlaps only its neighbours enough, so each decision waits for the one before."""
    left = torch.arange(70, dtype=make.dtype, device=make.device)[:, None]
    return left * left.new_tensor([1, 0, 1, 0]) + left.new_tensor([0, 0, 4, 1]), 0.5


_CASES = [_scattered(150, 0.25, cross_compile=True), _scattered(1, 0.7), Case("a chain", _chain, FP32)]


def _traffic(args: Arguments, keep: torch.Tensor) -> tuple[int, int]:
    return args[0].nbytes + keep.nbytes, 0


SUITES = [Suite(NMS, _CASES if find_spec("torchvision") else [], [], _traffic, table="nms")]
