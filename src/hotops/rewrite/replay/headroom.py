"""A model's arenas, and whether they leave the program the memory that it would have in eager PyTorch."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import torch

from hotops.runtime import arenas

HEADROOM = 12
"""Between forward and backward, arenas hold more than what is saved. So many times that much must be free."""


@dataclass
class _Account:
    tenant: Hashable
    excess: int = 0
    lends: bool = False


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[arenas.Arena, _Account] = {}
        self._pressures: dict[torch.device, arenas.Pressure] = {}
        self._rooms: dict[torch.device, int] = {}
        """What plain steps had left free, before this call's first recording emptied the allocator's cache."""

    def all(self) -> list[arenas.Arena]:
        return list(self._accounts)

    def keep_only(self, kept: Collection[arenas.Arena]) -> None:
        self._accounts = {arena: account for arena, account in self._accounts.items() if arena in kept}

    def begin_call(self) -> None:
        self._rooms = {}

    def arena_for(self, device: torch.device, tenant: Hashable) -> arenas.Arena:
        """One that is not leased. A tenant's recordings take turns in it."""
        if device not in self._rooms:
            self._rooms[device] = arenas.room(device)
        free = (arena for arena, each in self._accounts.items() if each.tenant == (device, tenant) and arena.is_free)
        arena = next(free, None) or arenas.Arena(device)
        self._accounts.setdefault(arena, _Account((device, tenant)))
        return arena

    def admits(self, arena: arenas.Arena, excess: int | None) -> bool:
        """For a new recording with a backward. It has an `excess` of its own if it has made the arena grow."""
        device, account = arena.device, self._accounts[arena]
        account.excess = account.excess if excess is None else excess
        if fits := self._fits(device, min(self._rooms[device], arenas.room(device))):
            self._pressures[device] = arenas.Pressure.on(device)
        return fits

    def can_lend(self, device: torch.device) -> bool:
        """Even if the program kept a loan from every arena, a plain step would fit beside them."""
        room = arenas.room(device)
        pinned = sum(arena.nbytes for arena in self._accounts if arena.device == device)
        return 2 * pinned <= min(room, self._rooms.get(device, room))

    def note_loans(self, arena: arenas.Arena) -> None:
        self._accounts[arena].lends, self._pressures[arena.device] = True, arenas.Pressure.on(arena.device)

    def lenders(self) -> list[arenas.Arena]:
        return [arena for arena, each in self._accounts.items() if each.lends]

    def crowded_out(self) -> list[arenas.Arena]:
        """The program may have taken more memory since, or allowed itself less."""
        lost = []
        for device, before in list(self._pressures.items()):
            now = self._pressures[device] = arenas.Pressure.on(device)
            if now == before:
                continue
            lenders = [arena for arena in self.lenders() if arena.device == device]
            if lenders and not self.can_lend(device):
                lost += lenders
            if not self._fits(device, arenas.room(device)):
                del self._pressures[device]
                lost += [arena for arena, each in self._accounts.items() if each.excess and arena.device == device]
        return list(dict.fromkeys(lost))

    def _fits(self, device: torch.device, room: int) -> bool:
        return HEADROOM * sum(each.excess for arena, each in self._accounts.items() if arena.device == device) <= room
