"""Makes PyTorch convolutional networks faster on AMD and NVIDIA GPUs: `hotops.accelerate(model)`."""

from hotops.cli import interrupts as _interrupts  # noqa: F401

# isort: split
from hotops.runtime import patches as _patches

with _patches.hidden():  # modules keep operators in their tables
    from hotops import functional
    from hotops.report.explain import explain
    from hotops.report.page import Report
    from hotops.report.tune import tune
    from hotops.rewrite.model import accelerate, restore
    from hotops.tuner.session import tuning
    from hotops.tuner.settings import backend
    from hotops.tuner.tunable import TunableOp

__all__ = ["Report", "TunableOp", "accelerate", "backend", "explain", "functional", "restore", "tune", "tuning"]
