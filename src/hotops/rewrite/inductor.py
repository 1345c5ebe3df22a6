"""`torch.compile(model, backend="hotops")`: the patterns where they win, and Inductor for the rest.

Inductor keeps layer norm, batch norm with running statistics and the update of those, dense convolution, `cat` and
other pooling, as it fuses them with their neighbours. It also keeps `SyncBatchNorm`. As with Inductor alone, a
checkpointed batch norm moves its statistics once a step, where eager PyTorch does so twice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from hotops.ops.core import library
from hotops.ops.core.contract import Op
from hotops.rewrite import effects, layout
from hotops.rewrite.patterns import batch_norm, chains, conv, one_for_one, tracking
from hotops.runtime import compilers
from hotops.runtime.dynamo import checkpointed_graphs, needs_grad
from hotops.tuner.settings import check_settings


def _is_worth_a_kernel(pooling: fx.Node, name: str) -> bool:
    """Inductor fuses pooling with its neighbours, which gains more than our kernel, but for a maximum's backward."""
    return name.startswith("max_pool") and needs_grad(pooling)


_PATTERNS: tuple[Callable[[fx.Graph], None], ...] = (
    effects.follow_writes, batch_norm.apply, tracking.find, chains.apply, partial(layout.apply, for_compiler=True),
    batch_norm.fork, partial(one_for_one.replace_pools, where=_is_worth_a_kernel), conv.replace_grouped, tracking.apply,
)  # fmt: skip


def backend(
    module: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    check_settings()
    return compilers.inductor(rewrite(module), inputs, mode, options)


def rewrite(module: fx.GraphModule) -> fx.GraphModule:
    for body in checkpointed_graphs(module):
        rewrite(body)
    for step in _PATTERNS:
        step(module.graph)
    for node in module.graph.nodes:
        if isinstance(node.target, Op):
            node.target, node.args = library.call, (node.target.name, *node.args)
    module.graph.lint()
    module.recompile()
    return module
