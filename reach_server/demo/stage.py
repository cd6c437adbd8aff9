"""Starts the demo's providers, their heartbeats and the gateway, in a folder that it then removes."""

import asyncio
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from aiohttp import web

from reach_client import Heartbeat
from reach_server.app import serving
from reach_server.config.load import load
from reach_server.demo import providers

AGENT_KEY = "demo-key"


@dataclass(frozen=True)
class Stage:
    address: str
    orders_a_runs: asyncio.Event
    """Clear it to freeze the heartbeat of orders-a, as a hung process would."""
    refunds: list[int]
    """What the payment provider has paid out."""


@asynccontextmanager
async def staged(port: int) -> AsyncIterator[Stage]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-demo-")))
        refunds: list[int] = []
        applications = {
            "orders_a": providers.orders(),
            "orders_b": providers.orders(),
            "warehouse": providers.warehouse(),
            "payments": providers.payments(refunds),
        }
        urls = {name: await _start(application, stack) for name, application in applications.items()}
        provider_key = secrets.token_hex()
        file = _write_configuration(folder, provider_key, port=str(port), **urls)
        address = str(await stack.enter_async_context(serving(load(file))))

        runs = asyncio.Event()
        runs.set()
        await stack.enter_async_context(
            Heartbeat(address, provider="orders-a", key=provider_key, check=runs.wait)
        )
        await stack.enter_async_context(Heartbeat(address, provider="orders-b", key=provider_key))
        stack.callback(runs.set)
        yield Stage(address, runs, refunds)


async def _start(application: web.Application, stack: AsyncExitStack) -> str:
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


def _write_configuration(folder: Path, provider_key: str, **values: str) -> Path:
    (folder / "agent.key").write_text(AGENT_KEY)
    (folder / "provider.key").write_text(provider_key)
    template = Template(resources.files(__package__).joinpath("reach.yaml").read_text("utf-8"))
    (folder / "reach.yaml").write_text(template.substitute(values), "utf-8")
    return folder / "reach.yaml"
