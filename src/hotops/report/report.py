"""What `explain` and `tune` return."""

import json
from collections.abc import Sequence
from typing import Any

from hotops.report.page import Notes, Page, Table


class Report:
    """Print it, or take `to_json()` or `to_html()`."""

    def __init__(self, page: Page, printed: Sequence[Table | Notes], data: dict[str, Any]) -> None:
        self._page, self._printed, self._data = page, printed, data

    def __str__(self) -> str:
        return "\n\n".join(filter(None, map(str, [Notes("", self._page.summary), *self._printed])))

    __repr__ = __str__

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2)

    def to_html(self) -> str:
        """A page with charts. It has no script and fetches nothing."""
        return self._page.to_html()
