"""The operators that a region may have, each with its formula and its derivatives.

A formula calls its operands `a`, `b` and `c`, its result `y`, and the result's gradient `g`. `precise` is whether the
result is float32. It is valid both in a kernel, with `core.codegen.kernels`, and in PyTorch, with `FUNCTIONS`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.activations import KINKS
from hotops.ops.core.checks import FLOATS
from hotops.tuner.signature import dtype_name


class Operator(NamedTuple):
    run: Callable[..., Tensor]
    """PyTorch's own. It takes the operands, and then the step's settings."""
    formula: str
    """For a reduction, what is summed. `share` is one over the count of its terms."""
    derivatives: tuple[str | None, ...]
    """One for each operand. None for one that must be a number."""
    run_in_place: Callable[..., Tensor] | None = None
    kinks: tuple[float, ...] = ()
    """Where the derivative jumps, besides at the operator's own bounds."""


def biased(x: Tensor, bias: Tensor, axis: int) -> Tensor:
    """As a convolution or a linear layer adds it, under autocast too."""
    return x + bias.to(x.dtype).view(-1, *[1] * (x.dim() - axis - 1))


def _activation(function: Callable[..., Tensor], formula: str, *derivatives: str | None) -> Operator:
    kinks = KINKS.get(function.__name__.replace("hardsigmoid", "hardswish"), ())
    return Operator(function, formula, derivatives, partial(function, inplace=True), kinks)


_GELU_GATE = "sigmoid(a * (1.5957691216 + 0.0713548163 * a * a), precise)"

CASTS = {dtype_name(dtype): dtype for dtype in FLOATS}
REDUCTIONS = {
    "sum": Operator(torch.sum, "a", ("g",)),
    "mean": Operator(torch.mean, "a * share", ("g * share",)),
    "pool": Operator(lambda x: F.adaptive_avg_pool2d(x, 1), "a * share", ("g * share",)),
    # The root is taken after the sum. At zero, PyTorch's gradient is zero.
    "norm": Operator(lambda x, *rest: torch.linalg.vector_norm(x, 2, *rest), "a * a", ("a * (g / nonzero(y))",)),
}
"""But for "pool", their settings are the axes, and whether to keep them."""
ALONG_AN_AXIS = {
    "bias": Operator(biased, "a + b", ("g", "g")),
    "prelu": Operator(
        lambda x, slopes, axis: F.prelu(x, slopes),
        "where(a > 0, a, a * b)",
        ("where(a > 0, g, g * b)", "where(a > 0, 0.0, g * a)"),
        kinks=(0,),
    ),
}
"""Their second operand is a vector, and their setting is the axis that it lies along. For "prelu" that is 1."""
OPERATORS = {
    **REDUCTIONS,
    **ALONG_AN_AXIS,
    "add": Operator(operator.add, "a + b", ("g", "g"), operator.iadd),
    "sub": Operator(operator.sub, "a - b", ("g", "-g"), operator.isub),
    "mul": Operator(operator.mul, "a * b", ("g * b", "g * a"), operator.imul),
    "div": Operator(operator.truediv, "a / b", ("g / b", "-g * (a / b / b)"), operator.itruediv),
    "addcmul": Operator(torch.addcmul, "a + b * c", ("g", "g * c", "g * b")),
    "clone": Operator(torch.clone, "a", ("g",)),
    "neg": Operator(torch.neg, "-a", ("-g",), torch.neg_),
    "abs": Operator(torch.abs, "tl.abs(a)", ("g * sign(a)",), torch.abs_, (0,)),
    "square": Operator(torch.square, "a * a", ("g * (2 * a)",)),
    "sqrt": Operator(torch.sqrt, "sqrt(a)", ("g / (2 * y)",), torch.sqrt_),
    "rsqrt": Operator(torch.rsqrt, "1 / sqrt(a)", ("g * (-0.5 * y * y * y)",), torch.rsqrt_),
    "sin": Operator(torch.sin, "tl.sin(a)", ("g * tl.cos(a)",), torch.sin_),
    "cos": Operator(torch.cos, "tl.cos(a)", ("-g * tl.sin(a)",), torch.cos_),
    "sigmoid": Operator(torch.sigmoid, "sigmoid(a, precise)", ("g * ((1 - y) * y)",), torch.sigmoid_),
    "tanh": Operator(torch.tanh, "tanh(a)", ("g * (1 - y * y)",), torch.tanh_),
    "relu": _activation(F.relu, "where(a <= 0, 0.0, a)", "where(y <= 0, 0.0, g)"),
    "relu6": _activation(F.relu6, "clamp(a, 0.0, 6.0)", "where((a <= 0) | (a >= 6), 0.0, g)"),
    "leaky_relu": _activation(F.leaky_relu, "where(a > 0, a, a * b)", "where(y > 0, g, g * b)", None),
    # Not in place: PyTorch then keeps only the result, where this derivative would keep the operand too.
    "elu": Operator(F.elu, "where(a > 0, a, b * expm1(a))", ("where(a <= 0, g * (b * exp(a)), g)", None), kinks=(0,)),
    "hardtanh": _activation(F.hardtanh, "clamp(a, b, c)", "where((a <= b) | (a >= c), 0.0, g)", None, None),
    "hardsigmoid": _activation(
        F.hardsigmoid, "clamp(a + 3, 0.0, 6.0) * (1 / 6)", "where((a > -3) & (a < 3), g * (1 / 6), 0.0)"
    ),
    "hardswish": _activation(
        F.hardswish,
        "a * clamp(a + 3, 0.0, 6.0) * (1 / 6)",
        "where(a <= -3, 0.0, where(a < 3, g * (a * (1 / 3) + 0.5), g))",
    ),
    "silu": _activation(
        F.silu, "a * sigmoid(a, precise)", "g * (sigmoid(a, precise) * (1 + a * (1 - sigmoid(a, precise))))"
    ),
    "gelu": Operator(
        F.gelu, "a * normal_share(a, precise)", ("g * (normal_share(a, precise) + a * normal_density(a))",)
    ),
    "gelu_tanh": Operator(
        partial(F.gelu, approximate="tanh"),
        f"a * {_GELU_GATE}",
        (f"g * ({_GELU_GATE} * (1 + a * (1.5957691216 + 0.2140644488 * a * a) * (1 - {_GELU_GATE})))",),
    ),
    **{
        name: Operator(partial(Tensor.to, dtype=dtype), f"a.to(tl.{name}).to(tl.float32)", ("g",))
        for name, dtype in CASTS.items()
    },
}

FUNCTIONS: dict[str, Any] = {
    "tl": torch,
    **{name: getattr(torch, name) for name in ("where", "clamp", "sign", "sqrt", "tanh")},
    # Only for ELU. Unclamped, an overflow in the branch not taken would make second derivatives NaN.
    "exp": lambda a: torch.where(a < 0, a, 0).exp(),
    "expm1": lambda a: a.clamp(max=0).expm1(),
    "nonzero": lambda a: torch.where(a == 0, torch.inf, a),
    "sigmoid": lambda a, precise: torch.sigmoid(a),
    "normal_share": lambda a, precise: 0.5 + 0.5 * torch.erf(a * 0.5**0.5),
    "normal_density": lambda a: torch.exp(-0.5 * a * a) / (2 * torch.pi) ** 0.5,
}
"""On float32 tensors."""
