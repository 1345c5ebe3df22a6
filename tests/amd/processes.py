"""A process for each AMD GPU, in which CPU tensors count as being on it.

The tests' own has Triton's interpreter on, and Triton and hotops both remember what they know of a device.
"""

import functools
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import forkserver
from unittest import mock

from tests.amd import launcher
from tests.support import IMPORT_PATH

PRELOADED = ["tests.amd.preloaded"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def on(target, function, *args, **keywords):
    try:
        return _process(target).submit(function, *args, **keywords).result()
    except BrokenExecutor:  # the compiler crashed, which should fail one test only
        _process.cache_clear()
        raise


@functools.cache
def _process(target):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with mock.patch.dict(os.environ, NO_GPU | IMPORT_PATH):
        os.environ.pop("TRITON_INTERPRET", None)
        forkserver.ensure_running()
    return ProcessPoolExecutor(1, context, launcher.install, (target,))
