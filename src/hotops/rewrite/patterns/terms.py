"""What a graph node computes, in the operators that a pointwise region may have."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops.core.checks import FLOATS
from hotops.ops.pointwise.operators import ALONG_AN_AXIS, CASTS, OPERATORS, REDUCTIONS, biased
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import fusing
from hotops.runtime import device
from hotops.runtime.dynamo import example, example_geometry, is_ordinary, is_size

MIN_ELEMENTS = 2**17
"""A smaller region's pass takes no longer than its launch, and would not repay its compilation."""


class Term(NamedTuple):
    operator: str
    operands: tuple[Any, ...]
    """Nodes and numbers."""
    settings: tuple[Any, ...] = ()
    in_place: bool = False

    @property
    def sums(self) -> bool:
        return self.operator in REDUCTIONS

    @property
    def vector(self) -> fx.Node | None:
        """It is not broadcast as a region's other values are, so it must be an input."""
        return self.operands[1] if self.operator in ALONG_AN_AXIS else None


def term_of(node: fx.Node) -> Term | None:
    """None for a call that has no formula, or that overwrites what something else may read."""
    value = example(node)
    if value is None or not is_ordinary(value) or value.dtype not in FLOATS or device.obstacle(value.device):
        return None
    reader = _READERS[node.target] if nodes.calls(node, _READERS) else None
    named = reader and nodes.arguments_if_known(node, reader)
    term = reader(**named) if reader and named else None
    if term is None or not all(isinstance(each, fx.Node) or type(each) in (int, float) for each in term.operands):
        return None
    if term.operator == "div" and not is_tensor(term.operands[0]) and node.target is not operator.truediv:
        return None  # autocast widens `2 / x`, as it does any reciprocal, but not `torch.div(2, x)`
    if not effects.is_in_place(node):
        return term
    target = term.operands[0]
    may_overwrite = OPERATORS[term.operator].run_in_place and is_tensor(target) and effects.is_private(target)
    return term._replace(in_place=True) if may_overwrite and not effects.may_be_unrecorded(node) else None


def is_tensor(operand: object) -> bool:
    """What the layout pass adds has no example."""
    return isinstance(operand, fx.Node) and not is_size(operand)


def is_large(node: fx.Node) -> bool:
    return dtype_of(node) in FLOATS and fusing.has_at_least(MIN_ELEMENTS, node)


def is_small(node: fx.Node) -> bool:
    """Beside the images around it."""
    return example(node) is not None and (not fusing.has_at_least(MIN_ELEMENTS, node) or 1 in fusing.shape_of(node)[2:])


def is_a_slice(node: fx.Node) -> bool:
    """Of a channels-last image's channels."""
    shape = fusing.shape_of(node)
    return len(shape) > 3 and min(shape[1:]) > 1 and strides_of(node)[1] == 1 and strides_of(node)[-1] > shape[1]


def dtype_of(node: fx.Node) -> torch.dtype | None:
    return None if (value := example(node)) is None else value.dtype


def strides_of(node: fx.Node) -> tuple[int, ...]:
    return () if (value := example(node)) is None else example_geometry(value)[1]


def _is_floating(operand: Any) -> bool:
    """An integer's power of 2.0 is a float, where its square would overflow."""
    return is_tensor(operand) and ((dtype := dtype_of(operand)) is None or dtype.is_floating_point)


def _reduction(name: str, input: Any, dim: Any, keepdim: Any) -> Term | None:
    rank = len(fusing.shape_of(input))
    axes = range(rank) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    if not (rank and axes and all(type(axis) is int for axis in axes) and type(keepdim) is bool):
        return None
    return Term(name, (input,), (tuple(sorted(axis % rank for axis in axes)), keepdim))


def _cast(input: Any, dtype: Any) -> Term | None:
    given = example(input)
    names = [name for name, each in CASTS.items() if each is dtype and given is not None and given.dtype is not dtype]
    return Term(names[0], (input,)) if names else None


def _binary(name: str) -> Callable[..., Term]:
    return lambda input, other: Term(name, (input, other))


def _unary(name: str) -> Callable[..., Term]:
    return lambda input, inplace=False: Term(name, (input,))


def _prelu(input: Any, weight: Any) -> Term | None:
    return Term("prelu", (input, weight), (1,)) if len(fusing.shape_of(input)) > 1 else None


_ACTIVATIONS = "sigmoid", "tanh", "relu", "relu6", "hardsigmoid", "hardswish", "silu"
_UNARY = "neg", "abs", "sqrt", "rsqrt", "sin", "cos", *_ACTIVATIONS
_BY_NAME: dict[str, Callable[..., Term | None]] = {
    **{name: _binary(name) for name in ("add", "sub", "mul", "div")},
    **{name: _unary(name) for name in (*_UNARY, "square")},
    "truediv": _binary("div"),
    "clone": lambda input: Term("clone", (input,)),
    "addcmul": lambda input, tensor1, tensor2: Term("addcmul", (input, tensor1, tensor2)),
    "pow": lambda input, exponent: Term("square", (input,)) if exponent == 2 and _is_floating(input) else None,
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: Term("leaky_relu", (input, negative_slope)),
    "prelu": _prelu,
    "elu": lambda input, alpha=1.0, inplace=False: Term("elu", (input, alpha)),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: Term("hardtanh", (input, min_val, max_val)),
    "gelu": lambda input, approximate="none": Term("gelu" if approximate == "none" else "gelu_tanh", (input,)),
    "sum": lambda input, dim=None, keepdim=False: _reduction("sum", input, dim, keepdim),
    "mean": lambda input, dim=None, keepdim=False: _reduction("mean", input, dim, keepdim),
    "norm": lambda input, p=None, dim=None, keepdim=False: _reduction("norm", input, dim, keepdim) if p == 2 else None,
}
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}
_IN_PLACE |= {f"{name}_": name for name in ("add", "sub", "mul", "div", "leaky_relu", "hardtanh", *_UNARY)}
_READERS: dict[object, Callable[..., Term | None]] = {
    **{spelling: reader for name, reader in _BY_NAME.items() for spelling in nodes.spellings(name)},
    **{each: _BY_NAME[plain] for name, plain in _IN_PLACE.items() for each in nodes.spellings(name)},
    torch.linalg.vector_norm: lambda x, ord=2, dim=None, keepdim=False: _BY_NAME["norm"](x, ord, dim, keepdim),
    F.adaptive_avg_pool2d: lambda input, output_size: (
        Term("pool", (input,)) if output_size in (1, (1, 1), [1, 1]) else None
    ),
    biased: lambda x, bias, axis: Term("bias", (x, bias), (axis,)),
    "to": _cast,
    "float": lambda input: _cast(input, torch.float32),
    "half": lambda input: _cast(input, torch.float16),
    "bfloat16": lambda input: _cast(input, torch.bfloat16),
}
"""Each takes a call's arguments."""
