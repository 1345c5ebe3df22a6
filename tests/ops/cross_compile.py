"""Compiles the kernels of the declared cases for one GPU, with none present, and prints their resources as JSON.

It runs as a script, because the tests' own process has Triton's interpreter on. Arguments after the GPU's name keep it
to those tables' suites. Unless `TEST_ALL=1`, only a kernel's first launch is built, and not for every GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from hotops.ops.core.suites import Maker, suites
from hotops.ops.gemm.passes import GEMM, SCALED_GEMM
from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.reference import Call
from hotops.ops.norm.sync import KERNELS, SYNC_BATCH_NORM
from hotops.runtime import device, pacing
from hotops.runtime.collectives import Peers
from hotops.runtime.launch import Launch
from hotops.tuner.arguments import differentiable
from hotops.tuner.task import is_kernel
from tests.ops.gpus import FACTS, target
from tests.sampling import EVERYTHING
from tests.support import ROOT

OPS = ROOT / "src/hotops/ops"
FAMILIES = {
    name: path.relative_to(OPS).parts[0]
    for path in OPS.rglob("*.py")
    for name in re.findall(r"^@kernel\ndef (\w+)", path.read_text(), re.MULTILINE)
} | dict.fromkeys(("region_forward", "region_backward"), "pointwise")
"""By kernel."""
KERNEL_NAMES = set(FAMILIES)
WORKLOAD_TARGET = "sm_90"
"""The workloads' default kernels take minutes for each target. `tests/amd` builds them for AMD's."""
SURVEYS = "norm-forms", "cat-configurations", "timm-layers", "large-kernels", "gemm"
MATRIX_KERNELS = {
    "multiply", "convolve_normalized", "partial_covariances", "partial_gradient_products", "folded_input_gradient",
    "stream_normalized", "convolve_packed", "correlate_packed", "convolve_banded", "correlate_banded",
    "convolve_dense", "correlate_dense", "convolve_dense_normalized",
}  # fmt: skip
NARROW_LOADS = {
    "pack_image": 0,  # takes any strides
    "convolve_packed": 8,  # masks single pixels
    "mend_input_gradient": 0,  # gathers one channel's weights
    "spread_filters": 0,  # gathers taps
    "correlate_banded": 0,  # reads rows of any width
    "differentiate_rows": 8,  # keeps four values of each part
}
AMD_LOADS = {
    16: r"(global|buffer)_load_(lds_)?(dwordx4|b128)",
    8: r"(global|buffer)_load_(dwordx2|b64)",
    4: r"(global|buffer)_load_(lds_)?(dword|b32)\b",
    2: r"(global|buffer)_load_(ushort|short|u16|d16_b16)",
}
NVIDIA_LOADS = {
    16: r"ld\.global\.(v4\.b32|v2\.b64)|cp\.async\.cg",
    8: r"ld\.global\.(v2\.b32|b64)|cp\.async\.ca.*\], 0x8\b",
    4: r"ld\.global\.b32|cp\.async\.ca",
}


def resources(compiled):
    is_amd = "amdgcn" in compiled.asm
    code = compiled.asm["amdgcn" if is_amd else "ptx"]
    loads = AMD_LOADS if is_amd else NVIDIA_LOADS
    return {
        "kernel": compiled.name,
        "threads": compiled.metadata.num_warps * compiled.metadata.warp_size,
        "shared": compiled.metadata.shared,
        "widest_load": next((size for size, pattern in loads.items() if re.search(pattern, code)), 0),
        "multiplies": sorted(set(re.findall(r"v_mfma\w+|v_wmma\w+|mma\.sync|wgmma", code))),
        "flushes": "s_icache_inv" in code,
        **(amd_registers(code) if is_amd else nvidia_registers(code, compiled.asm["cubin"])),
    }


def amd_registers(code):
    """From the compiler's comments. Its occupancy, in waves a SIMD, counts registers but not LDS."""
    names = {
        "vector": "NumVgprs", "accumulators": "NumAgprs", "scalar": "TotalNumSgprs", "spilled": "ScratchSize",
        "registers": "NumVGPRsForWavesPerEU", "occupancy": "Occupancy",
    }  # fmt: skip
    notes = {"NumAgprs": 0} | dict(re.findall(r"^; (\w+): (\d+)$", code, re.MULTILINE))
    return {name: int(notes[note]) for name, note in names.items()}


def nvidia_registers(ptx, cubin):
    """The stack also has the array in which a sine reduces a huge argument. That is no spill."""
    array = re.search(r"__local_depot\d+\[(\d+)\]", ptx) if "__cudart_i2opi_f" in ptx else None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {"spilled": int(re.search(r"STACK:(\d+)", usage)[1]) - (-(-int(array[1]) // 8) * 8 if array else 0)}


def convolution_config(launch):
    return launch.fixed.get("S") if ".conv." in launch.kernel.fn.__module__ else None


def intended_load(launch, itemsize):
    """In bytes. Overlapping patches, and a convolution's strips, trade width for registers."""
    if config := convolution_config(launch):
        threads = launch.options["num_warps"] * device.facts(launch.device).lanes
        size = min(16, config.lanes.value * config.blocks.value * config.source.value.tile.value * itemsize // threads)
        return size if size >= 4 else 0
    return 8 if "patch" in launch.kernel.__name__ else NARROW_LOADS.get(launch.kernel.__name__, 16)


def is_aligned(workload):
    """Planes and rows of odd sizes have no aligned runs."""
    return not re.search(r"contiguous|3 \+ 61|127", workload)


def pretend(name):
    """Makes Triton and hotops take CPU tensors to be on that GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target(name)
    )
    triton.runtime.driver.set_active(driver)
    device.obstacle = lambda _: None
    device.facts = lambda _: FACTS[name]
    # As cuDNN does. What the CPU would choose depends on its instruction set.
    torch._C._conv_determine_backend_memory_format = lambda *_: torch.channels_last
    torch.backends.mkldnn.enabled = False  # on some CPUs it takes a product of 8-bit floats, and then refuses it


def count_only():
    """Whatever Triton would compile gets its source's hash, and is not built."""
    triton.compiler.compile = lambda source, options, **_: SimpleNamespace(hash=(source.hash(), repr(options)))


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
    yield "large gemm", GEMM, (a, a.t(), bias)
    if formats := device.facts(a.device).float8:
        a, scale = a.to(formats[0]), torch.ones(())
        yield "large scaled gemm", SCALED_GEMM, (a, a.t(), scale, scale, None, torch.bfloat16, True)


class Blanks(Maker):
    """Nothing runs, so a workload can have its real size, in memory that is never touched."""

    def normal(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype)


def without_filling(*methods):
    """Makes those in-place methods do nothing. A workload's gigabytes would take seconds."""
    return mock.patch.multiple(torch.Tensor, **dict.fromkeys(methods, lambda tensor, *_: tensor))


def blank_arguments(case):
    with without_filling("add_", "mul_"):
        return case.build(Blanks("cpu", case.dtypes[0]))


def launches_of(run, args):
    """Each launch that the call and its backward would make, with its tensors and scalars."""
    made = []
    noting = mock.patch.object(Launch, "__call__", lambda launch, tensors, *rest: made.append((launch, tensors, rest)))
    with noting, without_filling("zero_"):
        if outputs := list(differentiable(run(*args)).values()):
            inputs, grads = list(differentiable(args).values()), list(map(torch.empty_like, outputs))
            torch.autograd.grad(outputs, inputs, grads, allow_unused=True)
    return made


def built_by(run, args, is_wanted=lambda *_: True):
    """Describes their kernels, by hash."""
    built = {}
    for launch, tensors, scalars in launches_of(run, args):
        config, itemsize = convolution_config(launch), next((t.itemsize for t in tensors if t is not None), 0)
        is_matrix = bool(config and config.matrix) or launch.kernel.__name__ in MATRIX_KERNELS
        about = {"half_matrix": is_matrix and itemsize <= 2, "intended_load": intended_load(launch, itemsize)}
        if is_wanted(launch.kernel.__name__, about["half_matrix"]):
            compiled = launch.kernel.warmup(*tensors, *scalars, grid=launch.grid, **launch.fixed, **launch.options)
            built[compiled.hash] = about | resources(compiled)
    return built


def kernel_candidates(operator, args):
    """The default comes first."""
    return [run for name, run in operator.candidates(operator.problem(*args)).items() if is_kernel(name)]


def default_kernels(suite, workload, is_wanted=lambda *_: True):
    args = blank_arguments(workload)
    runs = kernel_candidates(suite.operator, args)
    return args, built_by(runs[0], args, is_wanted) if runs else {}


def is_built_for(name, kernel):
    """In a sample, one GPU has every kernel, and another the matrix product and a quarter of the rest."""
    return EVERYTHING or name == WORKLOAD_TARGET or kernel == "multiply" or zlib.crc32(kernel.encode()) % 4 == 0


def main(name, *tables):
    pretend(name)
    built, launched = {}, Counter()

    def is_wanted(kernel, half_matrix):
        launched[kernel, half_matrix] += 1
        return EVERYTHING or (launched[kernel, half_matrix] == 1 and is_built_for(name, kernel))

    def keep(kernels, label, is_workload):
        for key, each in kernels.items():
            built.setdefault(key, each | {"case": label, "workload": is_workload})

    for suite in suites():
        if tables and suite.table not in tables:
            continue
        for case in suite.workloads if name == WORKLOAD_TARGET and suite.table not in SURVEYS else []:
            keep(default_kernels(suite, case, is_wanted)[1], case.name, True)
        for case in (case for case in suite.cases if case.cross_compile):
            args = case.build(Maker("cpu", case.dtypes[0]))
            runs = kernel_candidates(suite.operator, args)
            if suite.operator is BATCH_NORM and Call(*args).training:
                runs += [partial(synchronized, ranks) for ranks in (1, 2, 1000)]
            for run in runs:
                keep(built_by(run, args, is_wanted), case.name, False)
    for label, operator, args in large_products():
        for run in kernel_candidates(operator, args):
            keep(built_by(run, args, is_wanted), label, True)
    if flush := pacing.instruction_cache_flush(torch.device("cpu")):
        keep(built_by(flush, ()), "flush", False)
    print(json.dumps(list(built.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
