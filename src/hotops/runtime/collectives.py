"""The two collectives of a synchronised batch norm, made as `nn.SyncBatchNorm` makes them."""

import weakref
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.modules._functions import SyncBatchNorm as SyncBatchNormFunction

from hotops.runtime.scopes import setting

__all__ = ["ALONE", "Peers", "SyncBatchNormFunction", "is_isolated", "isolated", "peers_in"]

_groups = weakref.WeakValueDictionary[int, Any]()
_isolated = ContextVar("hotops.isolated", default=False)


class Peers(NamedTuple):
    """Stands for a process group in graphs and caches, which must not keep a destroyed one alive."""

    group_id: int
    size: int

    @property
    def group(self) -> Any:
        group = _groups.get(self.group_id)
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's vector, as a row."""
        if self.size == 1:
            return message[None]
        group, rows = self.group, message.new_empty(self.size, len(message))
        if group._get_backend_name() == "gloo":
            dist.all_gather(list(rows.unbind()), message, group)
        else:  # torch 2.14 deprecates the second name
            (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(rows.view(-1), message, group)
        return rows

    def add_up(self, message: Tensor) -> None:
        """In place."""
        if self.size > 1:
            dist.all_reduce(message, group=self.group)


ALONE = Peers(0, 1)


def peers_in(group: Any) -> Peers:
    """None is the whole job. A rank outside the group is alone, as is a process outside any job."""
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    group = dist.group.WORLD if group is None else group
    size = dist.get_world_size(group)
    if size <= 1:
        return ALONE
    _groups[id(group)] = group
    return Peers(id(group), size)


def isolated() -> AbstractContextManager[object]:
    """For a run that the other ranks need not be making."""
    return setting(_isolated, True)


is_isolated = _isolated.get
