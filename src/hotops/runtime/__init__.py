"""Launching, layouts and device facts: the only place that uses private Triton or PyTorch names.

On ROCm it assumes the following, from the sources of Triton 3.6 and 3.8 and of PyTorch, and from no run on hardware.

- Triton's launcher takes the same arguments as on NVIDIA, which a tiny kernel proves once. There is no `maxnreg` or
  `launch_pdl`.
- A pointer into a storage under 2 GiB is compiled with 32-bit offsets. So a launch whose reach can vary takes Triton's
  ordinary route when a storage is larger. A grid's axis has under 2^32 threads, which is not checked beforehand.
- `gcnArchName` carries features after a colon, and there is no `shared_memory_per_block_optin`. The name tells the size
  of LDS.
- HIP counts a Radeon's compute units in pairs, and a kernel runs across a pair, with its registers and LDS.
- `L2_cache_size` is one die's, so the tuner rotates operands through the Infinity Cache's size. `_sleep` counts a
  slower clock on gfx11, so its rate is measured.
- Destroying a graph synchronises its device, so garbage collection is off during a capture. A change to
  `torch.backends.miopen.immediate` captures anew.
- MIOpen's batch norm takes a contiguous copy, unless `PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM` is set. For an unusual
  layout, PyTorch is run once to see its output's strides.
- Without hipBLASLt, PyTorch uses hipBLAS, and so does `torch-hipblaslt`. Triton has TF32 on gfx942 alone, where matrix
  products use it.
"""
