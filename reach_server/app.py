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
from reach_server.ledger.hold import RENEW_EVERY
from reach_server.ledger.ledger import Ledger
from reach_server.model.clock import Clock, system_clock
from reach_server.operations.admin import Admin
from reach_server.operations.health import check_health
from reach_server.operations.periodic import every
from reach_server.operations.verification import Verification
from reach_server.pipeline.attempts import Attempts
from reach_server.pipeline.calls import Calls
from reach_server.pipeline.fallbacks import Fallbacks
from reach_server.pipeline.gateway import Gateway
from reach_server.pipeline.inquiries import Inquiries
from reach_server.pipeline.recording import Recorder
from reach_server.pipeline.writes import Writes
from reach_server.registry.liveness import Liveness
from reach_server.routing.permits import Permits
from reach_server.routing.router import Router
from reach_server.store.durable import DurableStore
from reach_server.store.interface import Store
from reach_server.store.local import LocalStore
from reach_server.telemetry.records import LocalRecords

_UNTIL_CALLS_END = 86400


@asynccontextmanager
async def serving(
    config: Configuration, *, clock: Clock = system_clock, random: Random | None = None
) -> AsyncIterator[Listener]:
    """Runs a gateway, gives its gRPC address, and drains it on the way out."""
    snapshot, draining = config.snapshot, asyncio.Event()
    async with AsyncExitStack() as stack:
        store = LocalStore(config.state_folder / "volatile.db", clock)
        stack.push_async_callback(store.close)
        durable = DurableStore(config.state_folder / "durable.db", clock)
        stack.push_async_callback(durable.close)
        records = LocalRecords(config.state_folder / "records.db")
        stack.push_async_callback(records.close)
        for provider in snapshot.providers.values():
            stack.push_async_callback(provider.adapter.close)
        ledger = Ledger(durable, config.server.key_retention, clock)
        stack.push_async_callback(ledger.keep_up)
        gateway = _gateway(config, store, ledger, Recorder(records, clock), random or Random())

        def in_background(job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
            task = asyncio.create_task(job)
            stack.push_async_callback(_cancel, task)
            return task

        in_background(every(0.2, records.flush))
        in_background(every(10, store.sweep))
        in_background(every(10, durable.sweep))
        in_background(every(RENEW_EVERY, ledger.keep_up))
        in_background(every(2, Verification(gateway, ledger, gateway.calls.inquiries).ask_what_is_due))
        first_checks = []
        for provider in snapshot.providers.values():
            if provider.health:
                check = partial(check_health, provider, gateway.liveness)
                first_checks.append(in_background(check()))
                in_background(every(provider.health.interval, check))
        if first_checks:
            # So that the first call finds its provider, but a silent one cannot hold up the start.
            await asyncio.wait(first_checks, timeout=0.5)

        server = GrpcServer(gateway, Admin(gateway, ledger, records), draining)
        address = await server.start(config.server.grpc)
        try:
            if config.server.http:
                await stack.enter_async_context(serving_http(config.server.http, draining))
            yield address
        finally:
            draining.set()
            await _drain(server, gateway)


def _gateway(
    config: Configuration, store: Store, ledger: Ledger, recorder: Recorder, random: Random
) -> Gateway:
    clock = recorder.clock
    sessions, liveness = Sessions(store, clock), Liveness(store)
    attempts = Attempts(Router(clock, random), Permits(store, clock), liveness, clock, random)
    inquiries = Inquiries(attempts, ledger, recorder, clock)
    writes, fallbacks = Writes(ledger, attempts, inquiries, clock), Fallbacks(attempts, store, clock)
    calls = Calls(store, sessions, inquiries, writes, fallbacks, recorder, clock, config.server.max_calls)
    return Gateway(config.snapshot, sessions, liveness, attempts, calls, clock)


async def _drain(server: GrpcServer, gateway: Gateway) -> None:
    """Waits for every call, each of which has a timeout, but not for idle streams such as health watches."""
    stopping = asyncio.create_task(server.stop(grace=_UNTIL_CALLS_END))
    await asyncio.wait([stopping], timeout=0.05)
    while gateway.calls.recorder.in_flight:  # noqa: ASYNC110 - an event would tax every call
        await asyncio.sleep(0.02)
    await asyncio.gather(server.stop(grace=2), stopping)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
