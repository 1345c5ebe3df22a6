"""Generated programs do the same with and without hotops. `TEST_EXAMPLES=500` runs so many."""

import copy
import os
import random
import warnings

import numpy as np
import pytest
import torch

import hotops
from hotops.rewrite import backend
from hotops.rewrite.model import aside
from tests.rewrite.programs import program
from tests.support import outcome


def observe(source, prepare):
    """The tensors that a few steps give, and all else that they do. In float64, so that rounding takes no branch."""
    exec(source, scope := {"__name__": "program"})
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    model = prepare(scope["Model"]().double())
    tensors, effects = [], []

    def step():
        y = model(torch.randn(scope["batch"], 3, 2, 2, dtype=torch.float64))
        model.scale += 0.125
        if y.requires_grad:
            y.sin().sum().backward()
        return y

    for index in range(5):
        scope["between"](model, index)
        model.zero_grad()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = outcome(step)
        failed = isinstance(y, Exception)
        grads = [each.grad for each in model.parameters()]
        tensors.append((None if failed else y, grads, copy.deepcopy(model.state_dict()), model.kept.detach().clone()))
        effects.append({
            "result": repr(y) if failed else (y.requires_grad, y.stride()),
            "state": repr([getattr(model, name) for name in ("scale", "steps", "log", "table", "order", "counter")]),
            "class": (scope["Model"].gain, scope["Model"].count),
            "output": (model.output.getvalue(), [str(each.message) for each in caught]),
            "random": (random.random(), np.random.rand(), torch.rand(1).item(), model.rng.random()),
            "grad mode": torch.is_grad_enabled(),
        })  # fmt: skip
    return tensors, effects


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_EXAMPLES", 12))))
def test_a_generated_program(seed, monkeypatch):
    graphs, source = [], program(seed)
    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, graphs.append))
    monkeypatch.setattr(aside, "device_without_kernels", lambda *_: None)  # beside a GPU, the CPU has none
    expected, found = (observe(source, prepare) for prepare in (lambda model: model, hotops.accelerate))
    assert found[1] == expected[1], source
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    assert any(getattr(node.target, "name", None) == "batch_norm" for graph in graphs for node in graph.nodes)
