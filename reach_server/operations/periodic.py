"""A job that repeats for as long as the gateway runs."""

import asyncio
from collections.abc import Awaitable, Callable

from reach_server.model.errors import ReachError, internal_error


async def every(seconds: float, job: Callable[[], Awaitable[None]]) -> None:
    """Keeps the pace however long the job takes, and outlives the job's failures."""
    loop = asyncio.get_running_loop()
    due = loop.time() + seconds
    while True:
        await asyncio.sleep(due - loop.time())
        due = loop.time() + seconds
        try:
            await job()
        except ReachError:
            continue  # The store has logged it.
        except Exception as bug:
            internal_error(bug)
