"""How long to measure: the budget's deadline, and the limits that PyTorch's TunableOp settings give."""

import math
import time
from dataclasses import dataclass, replace

from hotops.tuner.settings import SettingError, tunableop_setting

OUT_OF_TIME = "the budget ran out"
OUT_OF_MEMORY = "the device ran out of memory"

Bound = tuple[float, float]
"""An absolute and a relative tolerance that every element must also meet."""


class OutOfTime(BaseException):
    """The budget is spent. Like an interrupt, it passes through code that catches errors."""

    def __str__(self) -> str:
        return OUT_OF_TIME


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self._start = time.perf_counter()
        self._end = self._start + seconds

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._start

    @property
    def left(self) -> float:
        return self._end - time.perf_counter()

    def require(self, seconds: float = 0.0) -> None:
        """Raises `OutOfTime` unless work that takes `seconds` can end in time."""
        if self.left <= seconds:
            raise OutOfTime


@dataclass(frozen=True)
class Limits:
    """Each is for one candidate. A race that is settled stops short of them."""

    calls: float = 32
    seconds: float = 1.0
    warmup_calls: float = 0
    """Beyond the first call, which is never timed."""
    warmup_seconds: float = 0.0
    rotated_bytes: int | None = None
    """None is the size of the device's L2."""
    bound: Bound | None = None
    may_capture: bool = False
    """Whether the trial may capture graphs. That can make another thread's work on the GPU fail."""

    @classmethod
    def from_environment(cls) -> "Limits":
        calls = _limit("MAX_TUNING_ITERATIONS", cls.calls) or math.inf
        seconds = _limit("MAX_TUNING_DURATION_MS", 1e3 * cls.seconds) / 1e3 or math.inf
        if calls == seconds == math.inf:
            calls = 10_000  # a dead heat on the margin would never settle
        warmup = _limit("MAX_WARMUP_ITERATIONS", 0), _limit("MAX_WARMUP_DURATION_MS", 0) / 1e3
        warmup_calls, warmup_seconds = (each or math.inf for each in warmup) if any(warmup) else warmup
        mebibytes = _number("ROTATING_BUFFER_SIZE", -1)
        rotated_bytes = None if mebibytes < 0 else int(mebibytes * 2**20)
        return cls(calls, seconds, warmup_calls, warmup_seconds, rotated_bytes, _bound())

    def brief(self) -> "Limits":
        return replace(self, calls=min(self.calls, 7), seconds=min(self.seconds, 0.03))


def _limit(name: str, default: float) -> float:
    """As in PyTorch, a negative one is 0."""
    return max(0, _number(name, default))


def _number(name: str, default: float) -> float:
    setting, text = tunableop_setting(name)
    number = default if text is None else _parsed(text)
    if math.isnan(number):
        raise SettingError(f"{setting} must be a number, not {text!r}")
    return number


def _bound() -> Bound | None:
    setting, text = tunableop_setting("NUMERICAL_CHECK")
    if text in (None, "0", "1"):  # older releases of PyTorch take a switch here
        return None
    absolute, _, relative = str(text).partition("_")
    bound = _parsed(absolute), _parsed(relative)
    if not all(each >= 0 for each in bound):
        raise SettingError(f"{setting} must be <atol>_<rtol>, as in 1e-5_1e-5, not {text!r}")
    return bound


def _parsed(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
