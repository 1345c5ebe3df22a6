"""What crosses between an arena and the program's memory. Strides are kept, even where elements overlap."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from hotops.runtime.layouts import is_dense, is_free_of_overlap
from hotops.runtime.memory import Buffer, Buffers, borrowed, copy_each


class Inlet:
    """The place of a tensor that a graph reads."""

    def __init__(self, tensor: Tensor) -> None:
        self._overlaps, self._strides = not is_free_of_overlap(tensor), tensor.stride()
        self._target = borrowed(_span(tensor) if self._overlaps else tensor)

    def takes(self, source: Tensor) -> bool:
        return not self._overlaps or source.stride() == self._strides

    def fill(self, source: Tensor) -> None:
        self._target.copy_(_span(source) if self._overlaps else source.detach())


class Outlets:
    """The places of a graph's results, which the next replay overwrites. Dense ones of a dtype take one launch."""

    def __init__(self, results: Sequence[Tensor | None]) -> None:
        self.places: list[Any] = [each if each is None else borrowed(each) for each in results]
        groups: dict[tuple[Any, bool, bool], dict[int, Tensor]] = defaultdict(dict)
        for i, each in enumerate(results):
            if each is not None:
                groups[each.dtype, is_dense(each), not is_free_of_overlap(each)][i] = each
        self._groups: list[tuple[slice, bool, list[Tensor]]] = []
        order: dict[int, Tensor] = {}
        for (_, _, overlaps), group in groups.items():
            sources = [borrowed(_span(each)) if overlaps else self.places[i] for i, each in group.items()]
            self._groups.append((slice(len(order), len(order) + len(group)), overlaps, sources))
            order |= group
        self.allocate = Buffers([buffer_like(each) for each in order.values()])
        places = {i: place for place, i in enumerate(order)}
        self._arrange = picker([places.get(i, -1) for i in range(len(results))])

    def without(self, lent: Collection[int]) -> "Outlets":
        return Outlets([None if i in lent else each for i, each in enumerate(self.places)]) if lent else self

    def copy_to(self, copies: list[Tensor]) -> Sequence[Any]:
        """Takes what `allocate` gave, and returns a copy or None for each result."""
        for group, overlaps, sources in self._groups:
            copy_each([*map(_span, copies[group])] if overlaps else copies[group], sources)
        return self._arrange([*copies, None])


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, for any number of places. A model has hundreds, and a loop in Python would show in each step."""
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[i] for i in places]


def fills_its_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def buffer_like(tensor: Tensor) -> Buffer:
    return Buffer(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _span(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last."""
    reach = sum(stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))
