"""Which of a file's entries still hold, and which are worth keeping."""

import torch

from hotops.runtime import machine
from hotops.tuner.entry import BRIEF, FULL, UNTUNED, Entry
from hotops.tuner.index import Index
from hotops.tuner.operator import operators_for


class Judge:
    """Sees entries as this machine would. It can tell the revision only of operators that are imported."""

    def __init__(self, index: Index) -> None:
        self._index = index
        gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
        self._devices = {machine.device_name(device): device for device in (torch.device("cpu"), *gpus)}

    def is_from_elsewhere(self, entry: Entry) -> bool:
        return entry.search != UNTUNED and entry.device not in self._devices

    def is_superseded(self, entry: Entry) -> bool:
        return entry.search in (BRIEF, UNTUNED) and self._index.get(entry.key, FULL) is not None

    def staleness(self, entry: Entry) -> str | None:
        """Why a result no longer holds on the device that it was measured on, as far as can be told here."""
        if entry.search == UNTUNED:
            return None
        revisions = [operator.revision for operator in operators_for(entry)]
        revision = revisions[0] if revisions and entry.revision not in revisions else entry.revision
        device = self._devices.get(entry.device)
        return entry.mismatch(entry.device, machine.libraries(device) if device else entry.libraries, revision)

    def status(self, entry: Entry) -> str:
        if stale := self.staleness(entry):
            return f"stale: {stale}"
        if self.is_superseded(entry):
            return "superseded"
        if self.is_from_elsewhere(entry):
            return "for another device"
        return {FULL: "in use", BRIEF: "in use", UNTUNED: "untuned"}.get(
            entry.search, "its search is of an unknown kind"
        )
