"""From the moments of each tile of a convolution's output to what the norm after it takes."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from hotops.ops.dense.config import Tile, Work
from hotops.ops.dense.plan import Geometry, Problem
from hotops.ops.group_norm.plan import KnownMoments
from hotops.ops.norm.candidates import Link
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.memory import Buffer

MERGED_TILES, FEW_TILES = 4096, 256
"""Whose moments a program of eight warps merges at a time, and a program of one."""
MAX_PADDING = 1.02
"""Starting a tile with each sample adds programs. A few more would cost what the norm saves."""

Recipient = Link | KnownMoments
"""A batch norm's, or a group norm's."""


class Statistics(ABC):
    """`work` is what the convolution must launch, to fill `new_moments`."""

    def __init__(self, geometry: Geometry, work: Work) -> None:
        self.work, self._columns = work, work.tiles * work.phases * work.config.phases
        self.new_moments = Buffer.flat((1 + 2 * geometry.outputs) * self._columns, torch.float32, geometry.device)

    @abstractmethod
    def hand_over(self, moments: Tensor | None, recipient: Any) -> None: ...


class _OfBatch(Statistics):
    def __init__(self, geometry: Geometry, work: Work) -> None:
        from hotops.ops.dense.kernels.epilogue import merge_tile_moments

        super().__init__(geometry, work)
        channels, place, overlap = geometry.outputs, geometry.device, work.config.overlap
        self._new_stats = Buffer.flat(5 * channels, torch.float32, place)
        self._merge = Launch(
            merge_tile_moments, place, (channels,), warps=8, overlap=overlap,
            tiles=self._columns, BLOCK=MERGED_TILES, OVERLAP=overlap,
        )  # fmt: skip

    def hand_over(self, moments: Tensor | None, recipient: Link) -> None:
        recipient.stats, recipient.count = self._new_stats(), 1
        self._merge((moments, recipient.stats))


class _OfSamples(Statistics):
    def __init__(self, geometry: Geometry, work: Work) -> None:
        from hotops.ops.dense.kernels.epilogue import merge_sample_moments

        super().__init__(geometry, work)
        channels, place, overlap = geometry.outputs, geometry.device, work.config.overlap
        planes, tiles = geometry.batch * channels, self._columns // geometry.batch
        block, warps = (FEW_TILES, 1) if tiles <= 2 * FEW_TILES else (MERGED_TILES, 8)
        self._new_values = Buffer((geometry.batch, 3, channels), (3 * channels, channels, 1), torch.float32, place)
        self._merge = Launch(
            merge_sample_moments, place, (planes,), warps=warps, overlap=overlap,
            tiles=tiles, channels=channels, BLOCK=block, OVERLAP=overlap,
        )  # fmt: skip

    def hand_over(self, moments: Tensor | None, recipient: KnownMoments) -> None:
        recipient.values = self._new_values()
        self._merge((moments, recipient.values))


def statistics_for(recipient: Recipient, problem: Problem, tile: Tile) -> Statistics | None:
    """Not for float32: far from zero, a tile's mean would be less exact than the norm's own kernels make it."""
    geometry, work = problem.geometry, Work(problem, tile)
    if geometry.dtype.itemsize != 2:
        return None
    if isinstance(recipient, Link):
        return None if geometry.transposed else _OfBatch(geometry, work)
    padded = Work(problem, tile, by_sample=True)
    most = max(MAX_PADDING * work.programs, device.facts(geometry.device).processors)
    return _OfSamples(geometry, padded) if padded.programs <= most else None
