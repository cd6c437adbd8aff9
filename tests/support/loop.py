"""One event loop in a thread, for the gateways and providers that blocking tests talk to."""

import asyncio
import threading
import time
from contextlib import contextmanager
from functools import cache

import uvloop


@cache
def _loop():
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(awaitable):
    async def wait():
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _loop()).result(60)


@contextmanager
def entered(manager):
    value = run(manager.__aenter__())
    try:
        yield value
    finally:
        run(manager.__aexit__(None, None, None))


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
