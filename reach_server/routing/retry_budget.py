"""Caps retries at a share of recent calls, so that a struggling provider does not get thrice the load."""

from collections import deque
from dataclasses import dataclass

from reach_server.model.clock import Clock

_SHARE = 0.2
_AT_LEAST = 3
_SECONDS = 10


@dataclass(slots=True)
class _Second:
    time: int
    calls: int = 0
    retries: int = 0


class RetryBudget:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seconds: deque[_Second] = deque(maxlen=_SECONDS + 1)

    def count_call(self) -> None:
        self._this_second().calls += 1

    def take(self) -> bool:
        now = self._this_second()
        recent = [second for second in self._seconds if second.time >= now.time - _SECONDS]
        allowed = max(_AT_LEAST, int(_SHARE * sum(second.calls for second in recent)))
        if sum(second.retries for second in recent) >= allowed:
            return False
        now.retries += 1
        return True

    def _this_second(self) -> _Second:
        now = int(self._clock())
        if not self._seconds or self._seconds[-1].time != now:
            self._seconds.append(_Second(now))
        return self._seconds[-1]
