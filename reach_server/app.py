"""The one place where the parts are wired together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from random import Random
from typing import Any

from reach_server.access.sessions import Sessions
from reach_server.api.grpc.server import GrpcServer
from reach_server.api.http import serving_http
from reach_server.config.load import Configuration
from reach_server.config.settings import Listener
from reach_server.model.clock import Clock, system_clock
from reach_server.operations.health import check_health
from reach_server.operations.periodic import every
from reach_server.pipeline.attempts import Attempts
from reach_server.pipeline.gateway import Gateway
from reach_server.registry.liveness import Liveness
from reach_server.routing.router import Router
from reach_server.store.local import LocalStore
from reach_server.telemetry.records import LocalRecords


@asynccontextmanager
async def serving(
    config: Configuration, *, clock: Clock = system_clock, random: Random | None = None
) -> AsyncIterator[Listener]:
    """Runs a gateway, gives its gRPC address, and drains it on the way out."""
    snapshot, draining = config.snapshot, asyncio.Event()
    async with AsyncExitStack() as stack:
        store = LocalStore(config.state_folder / "volatile.db", clock)
        stack.push_async_callback(store.close)
        records = LocalRecords(config.state_folder / "records.db")
        stack.push_async_callback(records.close)
        for provider in snapshot.providers.values():
            stack.push_async_callback(provider.adapter.close)

        liveness = Liveness(store)
        attempts = Attempts(Router(clock, random or Random()), liveness, clock)
        gateway = Gateway(snapshot, store, Sessions(store, clock), liveness, attempts, records, clock)

        def in_background(job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
            task = asyncio.create_task(job)
            stack.push_async_callback(_cancel, task)
            return task

        in_background(every(0.2, records.flush))
        in_background(every(10, store.sweep))
        first_checks = []
        for provider in snapshot.providers.values():
            if provider.health:
                first_checks.append(in_background(check_health(provider, liveness)))
                in_background(every(provider.health.interval, partial(check_health, provider, liveness)))
        if first_checks:
            # So that the first call finds its provider, but a silent one cannot hold up the start.
            await asyncio.wait(first_checks, timeout=0.5)

        server = GrpcServer(gateway, draining)
        address = await server.start(config.server.grpc)
        try:
            if config.server.http:
                await stack.enter_async_context(serving_http(config.server.http, draining))
            yield address
        finally:
            draining.set()
            await _drain(server, gateway)


async def _drain(server: GrpcServer, gateway: Gateway) -> None:
    """Waits for every call, each of which has a timeout, but not for idle streams such as health watches."""
    longest = max((capability.timeout for capability in gateway.snapshot.capabilities.values()), default=0)
    stopping = asyncio.create_task(server.stop(grace=longest + 5))
    await asyncio.wait([stopping], timeout=0.05)
    while gateway.in_flight:  # noqa: ASYNC110 - once in a process's life; an event would tax every call
        await asyncio.sleep(0.02)
    await asyncio.gather(server.stop(grace=2), stopping)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
