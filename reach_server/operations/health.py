"""Beats on behalf of a provider that cannot stream, by asking its health URL."""

import asyncio

from reach_server.model.errors import ReachError
from reach_server.pipeline.snapshot import Provider
from reach_server.registry.liveness import Liveness


async def check_health(provider: Provider, liveness: Liveness) -> None:
    assert provider.health
    try:
        async with asyncio.timeout(provider.health.interval):
            healthy = await provider.adapter.is_healthy(provider.health.url)
    except (ReachError, TimeoutError):
        return  # No answer is a missed beat.
    await liveness.beat(provider.name, provider.health.interval, healthy, "its health URL says so")
