"""Generated kernels. A `Pass` runs lines of code on every element of a region, with broadcasting and sums.

`geometry` cuts the tensors into tiles, `source` writes the kernel's text, and `kernels` has what that calls.
"""

from collections import ChainMap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.codegen.geometry import Form, Space, Tiles, Tiling
from hotops.ops.core.codegen.source import Access, Lines, kernel_source, pruned
from hotops.ops.core.tiling import INTERPRETED_SIDE, Tile
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div
from hotops.runtime.memory import Buffer

MIN_TILE = 256

TILES = {
    "triton": Tiles(Tile(64, 4, loads=2), Tile(64, 4, 2, stages=3, programs=4), Tile(64, 2, 2, stages=3, programs=8)),
    "triton-small": Tiles(Tile(64, 4, loads=1), Tile(64, 4, 1, stages=3, programs=8), Tile(64, 1, 2, 3, programs=16)),
}
"""The default comes first."""


class Write(NamedTuple):
    value: str
    form: Form
    """If it lacks some of the region's axes, it gets the sum along them."""
    takes_root: bool = False


class Pass:
    """A generated kernel, and after it a small one for each sum that several programs have shared."""

    def __init__(
        self, name: str, space: Space, place: torch.device, tiles: Tiles,
        lines: Lines, numbers: dict[str, float], reads: dict[str, Form], writes: dict[str, Write],
    ) -> None:  # fmt: skip
        from hotops.ops.core.codegen.kernels import compiled

        self._new = {key: write.form.buffer(place) for key, write in writes.items()}
        self.source, self._launches = "", list[tuple[Launch, list[str]]]()
        if not writes:
            return
        sums = [key for key, write in writes.items() if not space.is_whole(write.form)]
        keys = sorted(writes, key=sums.__contains__)
        tiling = Tiling(space, [*reads.values(), *(writes[key].form for key in keys)], len(sums), tiles, place)
        strides = dict(zip([*reads, *keys], tiling.strides, strict=True))
        loads, stores = [Access(f"{key}_in", key, strides[key], tiling) for key in reads], []
        for i, key in enumerate(keys):
            value, _, takes_root = writes[key]
            stores.append(store := Access(f"out{i}", value, strides[key], tiling, key in sums, takes_root))
            if store.parts > 1:
                keys[i] = f"parts of {key}"
                self._new[keys[i]] = Buffer.flat(store.parts * store.size, torch.float32, place)
                combine = _combination(store.parts, store.size, len(self._launches), takes_root, place)
                self._launches.append((combine, [keys[i], key]))

        lines, free = pruned(lines, [each.value for each in stores], reads)
        numbers = {key: numbers[key] for key in free if key in numbers}
        scalars: list[Any] = [numbers, *(each.arguments for each in (*loads, *stores)), *tiling.arguments]
        self.source = kernel_source(name, lines, loads, stores, scalars)
        launch = Launch(compiled(name, self.source), place, tiling.grid, warps=tiling.warps, **ChainMap(*scalars))
        self._launches.insert(0, (launch, [*reads, *keys]))

    def __call__(self, tensors: dict[str, Tensor]) -> None:
        """By the keys of `reads` and `writes`. It adds those to write that are not there yet."""
        for key, new in self._new.items():
            if key not in tensors:
                tensors[key] = new()
        for launch, keys in self._launches:
            launch([tensors[key] for key in keys])


def _combination(parts: int, size: int, earlier: int, takes_root: bool, place: torch.device) -> Launch:
    from hotops.ops.core.codegen.kernels import combine_parts

    rows, columns = (INTERPRETED_SIDE,) * 2 if device.interpreting() else (256, 8) if parts > 32 else (8, 128)
    overlap = device.facts(place).overlaps_launches
    return Launch(
        combine_parts, place, (ceil_div(size, columns),), warps=4, overlap=overlap,
        parts=parts, size=size, earlier=earlier, ROWS=rows, COLUMNS=columns, ROOT=takes_root, OVERLAP=overlap,
    )  # fmt: skip
