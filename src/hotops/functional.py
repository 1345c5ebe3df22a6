"""hotops' operators, under PyTorch's names and signatures.

Kernels take float32, float16 and bfloat16 tensors on a GPU, channels-last or contiguous. The element count may exceed
2^31, but norms, pooling and convolutions need fewer than about 2^31 pixels (batch times spatial size). They first copy
an input with gaps, or a gradient in another layout.

PyTorch runs everything else: other layouts, dtypes and devices, tensor subclasses, named tensors, `torch.func`,
forward-mode differentiation, function and dispatch modes, tracers and exporters. `momentum` may change on every call.
Any other float, such as `eps`, is part of the choice: past 64 values on one shape, PyTorch runs the calls with new
ones.

Under `torch.compile`, a call becomes registered operators if a kernel is chosen for the sizes being traced, and
PyTorch's operators otherwise, under any backend. They pass `torch.library.opcheck`. Their names, in `torch.ops.hotops`,
are private, and `torch.export` never sees them.

The names of operators and candidates below are those in reports and results files. `torch` is always a candidate, and
is the default for a call too short to repay a launch from Python, unless it is replayed.

**Batch norm** (`batch_norm`; with a `cat` or pooling, `batch_norm_chain`)

- The input has 2 to 5 dimensions and up to 2^20 channels. Parameters and running statistics are all float32, or all of
  the input's dtype. A fused residual has the input's shape and dtype. `momentum=None` works under `accelerate`.
- Statistics use Welford's method, so a mean far above the spread costs no accuracy.
- Backward keeps the input, and with a residual and an activation a bit an element. SiLU, GELU and Hardswish keep their
  input in place of the bits. A frozen norm does not keep its own input. Max pooling adds a byte an output.
- A chain takes up to 128 dense pieces in one layout. Norms that read the same pieces share their statistics. It pools
  channels-last images with a stride of 1 or 2: maxima up to 3 x 3, and averages of 2 x 2, which may move before a 1 x 1
  convolution.
- `triton-1`, `triton-2` and `triton-3` take that many launches each way, for ever larger inputs. `triton-folded` and
  `triton-ragged` are for large ones whose pixels or planes are not multiples of 16 bytes.

**Group and instance norm** (`group_norm`)

- A group has up to 2,048 channels. Backward keeps the input, and eight numbers for each channel of each sample.
- `accelerate` fuses `activation(norm(x + bias + shift) * scale + shift + residual)`, and gives PyTorch's strides
  wherever a program can see them. Under autocast, an output that only a convolution reads is written in 16 bits.
- `triton-1` is one launch, for small groups or enough of them to fill the GPU, and `triton-3` is three.

**Layer norm** (`layer_norm`)

- A row has up to 8,192 elements, and each width compiles its own kernels. Any input but a contiguous one is copied.
- Under autocast the output is float32, as PyTorch's is, but a 16-bit input is read as it is. `accelerate` writes 16
  bits where autocast would round the output at once. Backward keeps the input, the weight and two numbers a row.
- `triton-large` and `triton-small` have other tiles than `triton`.

**Pooling**

- Every argument that PyTorch has is taken. `mean` and `amax` have a kernel over the axes after the channels, with no
  `out=`, and no `dtype` but float32. Lp pooling has one for finite powers.
- In max pooling the first of a tie wins, NaN propagates, and padding is never chosen. Backward keeps a byte an output,
  or more past 256 taps. `amax` shares the gradient among ties, and keeps its input, its output and a count. Lp pooling
  keeps its input and a float an output. Averages keep nothing.
- Every backward is deterministic, so in deterministic mode adaptive and 3-D pooling take a kernel at any size.
- `triton-separable` makes a pass for each axis, `triton-split` divides a few large planes, and `triton-loops` is the
  general kernel. `torch-mean` serves a window that is the whole input. On the CPU, `torch-channels-last` and
  `torch-contiguous` convert the layout.
- PyTorch 2.11's channels-last GPU kernels mistake the index of a window that is all `-inf`, and the gradient of a
  padded average. Where either matters, a kernel is the default at any size, and `torch` pools a contiguous copy.

**Grouped and depthwise convolution** (`conv_forward`, `conv_input_grad` and `conv_weight_grad`, each with its own
winner)

- Any padding, `"same"` included, dilation, bias, filter shape and channel multiplier is taken, and strides up to 16.
  One padded image has fewer than 2^31 elements. Transposed ones stay with PyTorch.
- Backward keeps the input and the weight, and the weight's gradient has the weight's strides. NaN and infinity reach
  only the results that they are a term of. Grouped float32 kernels use TF32 on NVIDIA while `torch.backends.cudnn`
  allows it.
- `triton` is a sliding window for small 2-D filters, and otherwise a direct convolution. `triton-other` has another
  tile, and `triton-sweep` or `triton-walk` is the other method. `triton-banded` runs 16-bit depthwise filters of 25
  taps or more, up to 57 wide, on the matrix units.
- PyTorch is the default for wide groups, where cuDNN keeps up, and eagerly where kernels would save less than they cost
  the host. A new input size costs the host a few milliseconds a layer, once.
- Where no gradient is needed, `accelerate` fuses a batch norm with running statistics and an activation into the
  forward kernel (`conv_epilogue`), for up to 64 outputs a group. It follows `conv_forward`'s choice, and has no
  results of its own.

**Dense convolution** (`dense_convolve`, for forward and the input's gradient, and `dense_correlate`, for the weight's)

- It has 1 to 3 dimensions and strides up to 8, and under `accelerate` may be transposed. There is no kernel for an axis
  that is both strided and dilated, a 3-D filter of more than 7 rows, or 2^31 elements.
- The rule weighs each pass against the vendor's, and chooses kernels only in 16 bits: usually up to 32 channels on
  either side, at 64 with something fused, and on few pixels. In float32, tuning or the backend must choose them.
- `accelerate` fuses the bias, an activation (in training, a ReLU of any kind), `x + k * conv`, and for large outputs a
  batch norm's statistics. A piece of a `cat` is written in place if its channels are a multiple of 8. A norm is never
  folded into the weights, as that would round them again.
- `triton-short`, `triton-small` and `triton-split` have other tiles than `triton`, and `triton-sliding` is grouped
  convolution's sliding window. `triton-epilogue` follows the vendor's call with one kernel for all that is fused,
  and `cudnn-fused` leaves a bias and a ReLU to cuDNN.

**The first convolution** (`stem_conv`, under `accelerate` only)

- It takes 16-bit images of up to 4 channels that need no gradient, undilated filters up to 7 x 7, strides up to 8, and
  up to 1,024 outputs in multiples of 8. Backward keeps the weight and a padded, four-channel copy of the images.

**Convolution + batch norm** (`conv_batch_norm`, under `accelerate` only)

- It takes 16-bit channels-last images with multiples of 8 channels, and never stores the convolution's output.
- Inference takes any filter, and reads the norm's tensors on every call. Training takes 1 x 1 filters that at least
  double up to 512 channels, with no padding or bias, and ReLU, ReLU6, leaky ReLU or no activation. Backward keeps the
  input, the weight, a bit an output and two matrices no larger than the weight.
- `triton-wide`, `triton-narrow` and `triton-small` have other tiles than `triton`, `triton-dense` is dense
  convolution's kernel, and `apart` runs the two in turn. The rule weighs memory too, but tuning weighs time alone, so
  it may part a pair.

**Pointwise regions** (`pointwise`, under `accelerate` only)

- A region has up to 12 calls: arithmetic, casts and activations, and after them a sum, a mean, a 2-norm or global
  average pooling. Any other operator ends it.
- PyTorch still draws random masks, and runs regions of under 2^17 elements.
- The bias of a vendor's convolution joins a region, from 2^14 outputs on.
- A kernel depends on the expression, and on no size or number.

**Non-maximum suppression** (`nms`, under `accelerate` only)

- It is torchvision's `nms` or `batched_nms`, in float32 or under autocast, for 2,048 to 16,384 boxes.

**Resizing** (`upsample`, under `accelerate` only)

- It is `F.interpolate` in the modes `nearest`, `nearest-exact`, `linear`, `bilinear` and `trilinear`, without
  `antialias`. It writes straight into a `cat` of channels that follows it.

**Matrix products** (`gemm`, a problem for the result and for each gradient; `scaled_gemm`)

- Operands may have any strides. Kernels sum in float32, add the bias before they round, and use TF32 while
  `torch.backends.cuda.matmul` allows it. Backward keeps the operands, and may keep a padded copy of the second.
- `torch-cublas` and `torch-cublaslt`, or on ROCm `torch-rocblas` and `torch-hipblaslt`, switch the process's preferred
  library for the length of their call. Only your own tuning chooses them.
- `triton-padded` calls PyTorch on copies whose rows are multiples of 16 bytes. It is the default for unaligned 16-bit
  problems on Hopper and later, where that saves time.
- `triton-128x64` and the like are tiles, and never a default. `triton-128x64-persistent` is one wave of programs, and
  `triton-128x64-split` divides a long sum.
- PyTorch runs `out=` and `out_dtype=`; an `addmm` with `alpha`, `beta` or an input that is not a value for each column;
  a `matmul` with a vector, or with a broadcast operand that needs a gradient; rows 2^22 elements apart; and every call
  under `torch.compile` or while split-K is forbidden.
- `scaled_mm` has no gradient. Its kernels take a row-major by a column-major operand, float32 scales that are both
  `TensorWise` or both `RowWise`, and a bias. The formats are `float8_e4m3fn` and `float8_e5m2` from compute capability
  8.9, on gfx950 and on gfx12, and `float8_e4m3fnuz` and `float8_e5m2fnuz` on gfx942.

**`cat` and `stack`**

- Any rank, dimension, strides and mix of dtypes is taken, and `out=`. Up to 32 neighbouring inputs of one dtype take
  one launch. Backward takes views and keeps nothing.
- PyTorch is the default for contiguous, aligned inputs, where it is near the floor. It always runs conversions that do
  not widen, conjugated inputs, and an `out` that has another shape or shares an input's storage.
"""

from hotops.ops.cat import cat, stack
from hotops.ops.convolutions import conv1d, conv2d, conv3d
from hotops.ops.gemm import addmm, bmm, linear, matmul, mm, scaled_mm
from hotops.ops.group_norm import group_norm_act, instance_norm_act
from hotops.ops.layer_norm import layer_norm
from hotops.ops.norm import batch_norm, batch_norm_act
from hotops.ops.pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    amax,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    mean,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "addmm",
    "amax",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "batch_norm_act",
    "bmm",
    "cat",
    "conv1d",
    "conv2d",
    "conv3d",
    "group_norm_act",
    "instance_norm_act",
    "layer_norm",
    "linear",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mean",
    "mm",
    "scaled_mm",
    "stack",
]
