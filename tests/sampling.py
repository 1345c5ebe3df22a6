"""Which tests run by default, and in what order. `TEST_ALL=1` runs every one.

With `on="cpu"`, a `grid` or `slow` marker counts only where there is no GPU.
"""

import itertools
import os
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

EVERYTHING = os.environ.get("TEST_ALL") == "1"
AMD_TESTS = Path(__file__).parent / "amd"


def runs_all_of(config, path):
    """AMD's tests also run whole where the command names their folder, or something in it."""
    named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return EVERYTHING or (path.is_relative_to(AMD_TESTS) and any(p.resolve().is_relative_to(AMD_TESTS) for p in named))


def cover(facets):
    """A few keys of `facets` whose sets together hold all that any does. Ties fall evenly, and alike each time."""
    keys = sorted(facets, key=lambda key: zlib.crc32(str(key).encode()))
    missing, chosen = set().union(*facets.values()), []
    while missing:
        chosen.append(max(keys, key=lambda key: len(facets[key] & missing)))
        missing -= facets[chosen[-1]]
    return chosen


def facets_of(item):
    if describe := item.get_closest_marker("grid").kwargs.get("facets"):
        return set(describe(**item.callspec.params))
    return {(name, repr(value)) for name, value in item.callspec.params.items()}


def is_marked(item, name):
    here = "cuda" if torch.cuda.is_available() else "cpu"
    return any(marker.kwargs.get("on", here) == here for marker in item.iter_markers(name))


def sample(items):
    quick = [item for item in items if not is_marked(item, "slow")]
    grids = defaultdict(dict)
    for item in quick:
        if is_marked(item, "grid"):
            grids[item.path, item.originalname][item.nodeid] = facets_of(item)
    spare = {case for grid in grids.values() for case in grid.keys() - cover(grid)}
    return [item for item in quick if item.nodeid not in spare]


def long_ones_first(items, workers):
    """`--dist worksteal` gives each worker an equal run of the list, and an idle one takes the end of another's."""
    long = [item for item in items if item.get_closest_marker("long")]
    rest = (item for item in items if not item.get_closest_marker("long"))
    ordered = []
    for worker in range(workers):
        first, size = long[worker::workers], (len(items) - len(ordered)) // (workers - worker)
        ordered += [*first, *itertools.islice(rest, max(0, size - len(first)))]
    return ordered


@pytest.hookimpl(trylast=True)  # after -k, so that a grid is sampled from what was asked for
def pytest_collection_modifyitems(config, items):
    if not EVERYTHING:
        whole = {path for path in {item.path for item in items} if runs_all_of(config, path)}
        sampled = set(sample([item for item in items if item.path not in whole]))
        kept = [item for item in items if item.path in whole or item in sampled]
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    if worker := getattr(config, "workerinput", None):
        items[:] = long_ones_first(items, worker["workercount"])
