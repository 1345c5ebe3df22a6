"""Graph capture for the CPU. As on a GPU, capturing computes nothing, and a replay runs no Python of the model's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.before, self.made = [], {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs or {}))
        given = {each.untyped_storage() for each in tree_leaves(call) if isinstance(each, torch.Tensor)}
        self.before |= {each: each.clone() for each in given - self.before.keys() - self.made.keys()}
        result = func(*args, **(kwargs or {}))
        fresh = {
            i: each.data
            for i, each in enumerate(tree_leaves(result))
            if isinstance(each, torch.Tensor) and each.untyped_storage() not in given
        }
        self.made |= {each.untyped_storage(): None for each in fresh.values()}
        self.steps.append((func, *call, fresh))
        return result

    def undo(self):
        for memory, contents in self.before.items():
            memory.copy_(contents)
        for memory in self.made:
            memory.fill_(255)

    def replay(self):
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            for func, args, kwargs, fresh in self.steps:
                results = tree_leaves(func(*args, **kwargs))
                for i, memory in fresh.items():
                    memory.copy_(results[i])


class Arena:
    def __init__(self, device):
        pass

    def capture(self, work):
        tape = Tape()
        try:
            with torch.random.fork_rng([]), tape:
                return tape.replay, work()
        finally:
            tape.undo()

    def leaves_room(self):
        return True
