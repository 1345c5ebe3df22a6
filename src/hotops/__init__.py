"""Makes PyTorch convolutional networks faster on AMD and NVIDIA GPUs: `hotops.accelerate(model)`."""

from hotops import functional
from hotops.report.explain import Report, explain
from hotops.rewrite.model import accelerate, restore
from hotops.tuner.settings import backend

__all__ = ["Report", "accelerate", "backend", "explain", "functional", "restore"]
