"""Finds all the kernels that a graph needs, forward and backward, so that they compile at once.

The graph is rehearsed on hollow tensors, when its first call meets a kernel that is not in the cache. A warm start pays
nothing for that, and a rehearsal that goes wrong costs only time.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from hotops.rewrite import effects
from hotops.runtime import compiling, hollow, kernel_cache, launch, modes, signals, switches
from hotops.tuner import dispatch, log
from hotops.tuner.arguments import differentiable


def precompiling(run: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """`run`, which runs `module`."""
    is_new = True

    def call(*inputs: Any) -> Any:
        nonlocal is_new
        if not is_new:
            return run(*inputs)
        is_new = False
        with kernel_cache.on_first_miss(partial(_precompile, module, inputs, switches.positions())):
            return run(*inputs)

    return call


def _precompile(module: fx.GraphModule, inputs: Sequence[Any], positions: list[Any]) -> None:
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if modes.capturing() or not (compiling.most_workers() and all(map(modes.is_plain, tensors))):
        return
    jobs, device = compiling.Jobs(), next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))

    def find_jobs() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or this thread would open the first GPU
        switches.adopt(positions)
        with compiling.dry_run(jobs), dispatch.forecasting(), hollow.rehearsal():
            launch.rehearse_self_check(device)
            _rehearse(module, inputs)

    with signals.deferred():
        try:
            modes.apart(find_jobs)
        except Exception as error:
            log.say(2, f"some kernels will compile one by one, as a rehearsal {log.raised(error)}")
    log.say(2, f"compiling {len(jobs)} kernels")
    compiling.compile_all(jobs, timeout=None)


def _rehearse(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    leaves: list[Tensor] = []
    roots: list[Any] = []

    def twin(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(twin, value))
        if not isinstance(value, Tensor):
            return value
        if not value.requires_grad:
            return hollow.like(value)
        leaves.append(hollow.like(value).requires_grad_())
        with torch.enable_grad():
            return leaves[-1] if value.is_leaf else leaves[-1].clone()  # the graph may write it

    def result_of(node: fx.Node, args: Any, keywords: Any) -> Any:
        if node.op != "output" and not (effects.communicates(node) or effects.uses_streams(node)):
            with suppress(Exception):
                if isinstance(node.target, str):
                    return getattr(args[0], node.target)(*args[1:], **keywords)
                return node.target(*args, **keywords)
        roots.append(args)
        return twin(node.meta.get("example_value"))

    given = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    values = {node: each if {user.target for user in node.users} == {"item"} else twin(each) for node, each in given}
    for node in module.graph.nodes:
        if node not in values:
            values[node] = result_of(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
    if outputs := list(differentiable(roots).values()):
        with modes.no_autocast():
            torch.autograd.grad(outputs, leaves, list(map(torch.empty_like, outputs)), allow_unused=True)
