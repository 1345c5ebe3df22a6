"""Compiles the kernels of the declared cases for one GPU, with none present, and prints their resources as JSON.

It runs as a script, because the tests' own process has Triton's interpreter on. Arguments after the GPU's name keep it
to those tables' suites.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotops.ops.gemm.products import GEMM, SCALED_GEMM
from hotops.ops.norm.call import Call
from hotops.ops.norm.operators import BATCH_NORM
from hotops.ops.norm.sync.operator import KERNELS, SYNC_BATCH_NORM
from hotops.ops.suites import Maker, suites
from hotops.runtime import device, pacing
from hotops.runtime.collectives import Peers
from hotops.runtime.launch import Launch
from hotops.tuner import reference
from hotops.tuner.arguments import tensors
from hotops.tuner.task import is_kernel

SHARED_MEMORY_KIB = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "sm_80": 163, "sm_90": 227}
WORKLOAD_TARGETS = "gfx942", "sm_90"
"""The workloads' default kernels take minutes for all targets, so they are built for one of each make."""
SURVEYS = "norm-forms", "cat-configurations", "timm-layers", "large-kernels", "gemm"
MATRIX_KERNELS = {
    "multiply", "convolve_normalized", "partial_covariances", "partial_gradient_products", "folded_input_gradient",
    "stream_normalized", "convolve_packed", "correlate_packed",
}  # fmt: skip
NARROW_LOADS = {"pack_image": 0, "convolve_packed": 8}
"""The first takes any strides, and the second masks single pixels."""


def resources(compiled):
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        spilled = int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", code)[1])
        loads = {16: r"(global|buffer)_load_(lds_)?(dwordx4|b128)", 8: r"(global|buffer)_load_(dwordx2|b64)"}
        loads[4] = r"(global|buffer)_load_(lds_)?(dword|b32)\b"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
        code = compiled.asm["ptx"]
        loads = {16: r"ld\.global\.(v4\.b32|v2\.b64)|cp\.async\.cg", 8: r"ld\.global\.(v2\.b32|b64)"}
        loads[8] += r"|cp\.async\.ca.*\], 0x8\b"
        loads[4] = r"ld\.global\.b32|cp\.async\.ca"
    widest = next((size for size, pattern in loads.items() if re.search(pattern, code)), 0)
    found = {"kernel": compiled.name, "spilled": spilled, "shared": compiled.metadata.shared, "widest_load": widest}
    multiplies = bool(re.search(r"v_mfma|v_wmma|mma\.sync|wgmma", code))
    return found | {"multiplies": multiplies, "flushes": "s_icache_inv" in compiled.asm.get("amdgcn", "")}


def convolution_scheme(launch):
    return launch.fixed.get("S") if ".conv." in launch.kernel.fn.__module__ else None


def intended_load(launch, itemsize):
    """In bytes. Overlapping patches, and a convolution's strips, trade width for registers."""
    if scheme := convolution_scheme(launch):
        threads = launch.options["num_warps"] * device.facts(launch.device).lanes
        size = min(16, scheme.lanes.value * scheme.blocks.value * scheme.source.value.tile.value * itemsize // threads)
        return size if size >= 4 else 0
    return 8 if "patch" in launch.kernel.__name__ else NARROW_LOADS.get(launch.kernel.__name__, 16)


def pretend(name):
    """Makes Triton and hotops take CPU tensors to be on that GPU."""
    if name.startswith("sm_"):
        target = GPUTarget("cuda", int(name[3:]), 32)
    else:
        target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    device.obstacle = lambda _: None
    device.facts = lambda _: device.Facts(
        processors=100,
        lanes=target.warp_size,
        nvidia=target.backend == "cuda",
        overlaps_launches=name == "sm_90",
        shared=SHARED_MEMORY_KIB[name] << 10,
        multiplies_from_shared=name == "sm_90",
        float8=device.float8_formats(name),
    )


class SilentPeers(Peers):
    def gather(self, message):
        return message.new_empty(self.size, len(message))

    def add_up(self, message):
        pass


def synchronized(ranks, *args):
    args = *args, SilentPeers(0, ranks)
    return SYNC_BATCH_NORM.candidates(SYNC_BATCH_NORM.problem(*args))[KERNELS](*args)


def large_products():
    """They are offered the largest tiles and the persistent schedule, as no small case is."""
    a, bias = torch.empty(4096, 64, dtype=torch.bfloat16), torch.empty(4096, dtype=torch.bfloat16)
    yield "large gemm", GEMM, (a, a.t(), bias, "relu")
    if formats := device.facts(a.device).float8:
        a, scale = a.to(formats[0]), torch.ones(())
        yield "large scaled gemm", SCALED_GEMM, (a, a.t(), scale, scale, None, torch.bfloat16, True)


def main(name, *tables):
    pretend(name)
    built = {}

    def compile_only(launch, tensors, *scalars):
        compiled = launch.kernel.warmup(*tensors, *scalars, grid=launch.grid, **launch.fixed, **launch.options)
        if compiled.hash not in built:
            scheme, itemsize = convolution_scheme(launch), next((t.itemsize for t in tensors if t is not None), 0)
            is_matrix = bool(scheme and scheme.matrix) or launch.kernel.__name__ in MATRIX_KERNELS
            about = {"case": label, "workload": is_workload, "half_matrix": is_matrix and itemsize <= 2}
            about["intended_load"] = intended_load(launch, itemsize)
            built[compiled.hash] = about | resources(compiled)

    Launch.__call__ = compile_only
    for suite in suites():
        if tables and suite.table not in tables:
            continue
        workloads = suite.workloads if name in WORKLOAD_TARGETS and suite.table not in SURVEYS else []
        for case in [*workloads, *(case for case in suite.cases if case.cross_compile)]:
            label, is_workload = case.name, case in workloads
            make = Maker("cpu", case.dtypes[0], max_batch=2)
            args = case.build(make)
            outputs = tensors(suite.operator.stock(*args)).values()
            grads = [make.like(output) for output in outputs if output.requires_grad]
            candidates = suite.operator.candidates(suite.operator.problem(*args))
            for candidate in list(filter(is_kernel, candidates))[: 1 if case in workloads else None]:
                reference.evaluate(candidates[candidate], args, grads)
            if suite.operator is BATCH_NORM and Call(*args).training and case not in workloads:
                for ranks in (1, 2, 1000):
                    reference.evaluate(partial(synchronized, ranks), args, grads)
    for label, operator, args in large_products():  # noqa: B007
        is_workload = True
        for candidate, run in operator.candidates(operator.problem(*args)).items():
            if is_kernel(candidate):
                run(*args)
    if flush := pacing.instruction_cache_flush(torch.device("cpu")):
        flush()
    print(json.dumps(list(built.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
