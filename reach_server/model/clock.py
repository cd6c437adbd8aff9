"""Time, passed in so that tests of expiry need not sleep."""

import time
from collections.abc import Callable

Clock = Callable[[], float]
"""Seconds since the epoch. Wall time, because stored times are read by other processes."""

system_clock: Clock = time.time
