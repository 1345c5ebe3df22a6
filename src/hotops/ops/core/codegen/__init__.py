"""Generated kernels. A `Pass` runs lines of code on every element of a region, with broadcasting and sums.

| Module | Job |
|---|---|
| `lines` | The code, and its dependencies |
| `geometry` | From the tensors' strides to tiles |
| `source` | From lines and tiles to a kernel's text |
| `kernels` | What that text calls |
| `copies` | The simplest such kernel, which changes a tensor's layout or dtype |
"""

from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.codegen.geometry import Form, Space, Tiles, Tiling
from hotops.ops.core.codegen.lines import Lines, pruned
from hotops.ops.core.codegen.source import Access, kernel_source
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
        lines: Lines, numbers: dict[str, float], reads: dict[str, Form], writes: Sequence[Write],
    ) -> None:  # fmt: skip
        """The writes that are sums come last."""
        from hotops.ops.core.codegen.kernels import compiled

        sums = sum(not space.is_whole(each.form) for each in writes)
        tiling = Tiling(space, [*reads.values(), *(each.form for each in writes)], sums, tiles, place)
        accesses = [
            Access(f"{each}_in", each, strides, fold=0 if tiling.repeats(strides) else None)
            for each, strides in zip(reads, tiling.strides, strict=False)
        ]
        self._combined: list[tuple[int, Buffer, Launch]] = []
        for i, (write, strides) in enumerate(zip(writes, tiling.strides[len(reads) :], strict=True)):
            access = Access(f"out{i}", write.value, strides)
            if not space.is_whole(write.form):
                parts, size, apart = tiling.partials(strides)
                summed = [axis for axis, stride in zip(("rows", "columns"), strides[1:], strict=True) if not stride]
                takes_root, fold = write.takes_root and parts == 1, size if tiling.repeats(strides) else None
                access = Access(access.tensor, write.value, apart, " ".join(summed), takes_root, fold)
                if parts > 1:
                    partials = Buffer.flat(parts * size, torch.float32, place)
                    combine = _combination(parts, size, len(self._combined), write, place)
                    self._combined.append((len(accesses), partials, combine))
            accesses.append(access)

        free = pruned(lines, [each.value for each in writes], reads)[1]
        numbers = {each: numbers[each] for each in free if each in numbers}
        self.source = kernel_source(name, lines, accesses[: len(reads)], accesses[len(reads) :], [*numbers])
        strides_by_name = ChainMap(*(each.arguments(tiling.vector, tiling.down) for each in accesses))
        self._launch = Launch(
            compiled(name, self.source), place, (tiling.samples * tiling.splits * tiling.strips,),
            warps=tiling.tile.warps, **numbers, **strides_by_name,  # type: ignore[arg-type]
            height=tiling.height, vectors=tiling.width // tiling.vector, channels=tiling.channels,
            splits=tiling.splits, strips=tiling.strips,
            ROWS=tiling.rows, COLUMNS=tiling.columns, VECTOR=tiling.vector, DOWN=tiling.down, STAGES=tiling.stages,
            ADMITS=tiling.loops and device.facts(place).overlaps_launches,
        )  # fmt: skip

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        """Takes the tensors that it reads, and then those that it writes."""
        if not self._combined:
            return self._launch(tensors)
        targets = list(tensors)
        for position, new_partials, _ in self._combined:
            targets[position] = new_partials()
        self._launch(targets)
        for position, _, combine in self._combined:
            combine((targets[position], tensors[position]))


def _combination(parts: int, size: int, earlier: int, write: Write, place: torch.device) -> Launch:
    from hotops.ops.core.codegen.kernels import combine_parts

    rows, columns = (INTERPRETED_SIDE,) * 2 if device.interpreting() else (256, 8) if parts > 32 else (8, 128)
    overlap = device.facts(place).overlaps_launches
    return Launch(
        combine_parts, place, (ceil_div(size, columns),), warps=4, overlap=overlap,
        parts=parts, size=size, earlier=earlier, ROWS=rows, COLUMNS=columns, ROOT=write.takes_root, OVERLAP=overlap,
    )  # fmt: skip
