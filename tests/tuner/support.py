"""Candidates whose speed a test decides."""

import json
import time
from collections import Counter

import torch

import hotops

SLOW = 0.004


def slowly(function, seconds=SLOW):
    def slow(*args, **kwargs):
        time.sleep(seconds)
        return function(*args, **kwargs)

    return slow


def double(x):
    return x * 2


class Counted:
    """An operator whose first candidate is slow, and whose candidates count their calls."""

    def __init__(self, name="counted", first=double, **others):
        self.calls = Counter()
        candidates = {"stock": slowly(first), **(others or {"fast": first})}
        self.op = hotops.TunableOp(name, {each: self._counting(each, run) for each, run in candidates.items()})

    def _counting(self, name, run):
        def counted(*args, **kwargs):
            self.calls[name] += 1
            return run(*args, **kwargs)

        return counted


def tuned_choice(op, *args, **kwargs):
    with hotops.tuning():
        op(*args, **kwargs)
    return op.choice(*args, **kwargs)


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Calls(torch.nn.Module):
    """Calls each operator on the input."""

    def __init__(self, *ops):
        super().__init__()
        self.ops = ops

    def forward(self, x):
        return [op(x) for op in self.ops]


EXPORTED = hotops.TunableOp("exported", {"stock": slowly(double), "fast": double})
