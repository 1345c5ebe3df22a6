"""What the benchmark workloads' default plans take of an AMD GPU, at full size. They are compiled and not executed."""

import functools
import re

import triton
from torch.torch_version import TorchVersion

from hotops.ops.core.suites import suites
from hotops.runtime import device
from tests.amd import launcher
from tests.ops import cross_compile

LEAST_WAVES = 2
"""On a SIMD. With one, nothing runs while it waits for memory."""
LEAN_SCALARS = 100
"""Nearly all of the scalar registers would cost a wave too, which `Facts.resident` leaves out."""


@functools.cache
def workloads():
    """Some share a name, and differ in shape."""
    return {
        f"{suite.table or suite.operator.name}-{suite.operator.name}-{number}-{case.name}": (suite, case)
        for suite in suites()
        for number, case in enumerate(suite.workloads)
    }


def build(workload):
    """Describes its kernels."""
    suite, case = workloads()[workload]
    args = cross_compile.blank_arguments(case)
    runs = cross_compile.kernel_candidates(suite.operator, args)
    launches = cross_compile.launches_of(runs[0], args) if runs else []
    is_aligned = suite.table not in cross_compile.SURVEYS and cross_compile.is_aligned(case.name)
    built = (_described(*each, is_aligned) for each in launches)
    return list({kernel["hash"]: kernel for kernel in built}.values())


def _described(launch, tensors, scalars, is_aligned):
    compiled, facts = launcher.compile_launch(launch, *tensors, *scalars), device.facts(launch.device)
    kernel, waves = cross_compile.resources(compiled), compiled.metadata.num_warps
    itemsize = next((each.itemsize for each in tensors if each is not None), 0)
    streams = is_aligned and not compiled.name.startswith("combine")
    # A Radeon's matrix units have no float32.
    factors = r"bf16|f16|f8\w+" + "|f32" * (not facts.radeon)
    return kernel | {
        "hash": compiled.hash,
        "waves": min(facts.resident(waves, kernel["registers"], kernel["shared"]) * waves / 4, kernel["occupancy"]),
        "intended_load": cross_compile.intended_load(launch, itemsize) if streams else 0,
        "has_product": bool(re.search(rf"tt\.dot .*x({factors})> \*", compiled.asm["ttir"])),
    }


def _expected_occupancy(kernel, facts):
    """From Triton 3.9, LLVM shares an Instinct's 800 scalar registers in 16s, with 16 more for a trap handler."""
    waves = facts.resident(4, kernel["registers"], 0)
    if facts.radeon or TorchVersion(triton.__version__) < "3.9":
        return waves
    return min(waves, 800 // (16 * triton.cdiv(kernel["scalar"], 16) + 16))


def faults(kernel, facts):
    checks = {
        f"spills {kernel['spilled']} bytes a lane": kernel["spilled"],
        "is too large to launch": kernel["shared"] > facts.shared or kernel["threads"] > 1024,
        "multiplies with no matrix instruction": kernel["has_product"] and not kernel["multiplies"],
        f"loads {kernel['widest_load']} bytes at a time": kernel["widest_load"] < kernel["intended_load"],
        f"leaves {kernel['waves']:g} waves on a SIMD": kernel["waves"] < LEAST_WAVES,
        "has another occupancy than hotops would count": kernel["scalar"] <= LEAN_SCALARS
        and _expected_occupancy(kernel, facts) != kernel["occupancy"],
    }
    return [f"{kernel['kernel']} {fault}" for fault, holds in checks.items() if holds]
