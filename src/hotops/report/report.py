"""What `explain` and `tune` return."""

import json
from typing import Any


class Report:
    """Print it, or take `to_json()`."""

    def __init__(self, summary: str, table: str, data: dict[str, Any]) -> None:
        self._parts = summary, table, "\n".join(data["notes"])
        self._data = data

    def __str__(self) -> str:
        return "\n\n".join(filter(None, self._parts))

    __repr__ = __str__

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2)
