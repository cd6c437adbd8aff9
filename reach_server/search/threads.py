"""Keeps slow work off the event loop."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Value = TypeVar("Value")

# Not the loop's own threads, where a flood of searches would hold up the writing of records.
_THREADS = ThreadPoolExecutor(4, "search")


def in_thread(work: Callable[..., Value], *arguments: object) -> asyncio.Future[Value]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


class Memo(Generic[Value]):
    """Makes each value once for all who ask, and keeps those that were last asked for."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._work: OrderedDict[Hashable, asyncio.Future[Value]] = OrderedDict()

    async def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        work = self._work.get(key)
        if work is None or (work.done() and work.exception()):
            work = self._work[key] = in_thread(make)
        self._work.move_to_end(key)
        if len(self._work) > self._size:
            self._work.popitem(last=False)
        # One caller who gives up must not cancel it for the others.
        return await asyncio.shield(work)
