"""The HTTP port: `/healthz`, for balancers that cannot ask over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from reach_server.config.settings import Listener


@asynccontextmanager
async def serving_http(listener: Listener, draining: asyncio.Event) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        return web.Response(status=503, text="draining\n") if draining.is_set() else web.Response(text="ok\n")

    application = web.Application()
    application.router.add_get("/healthz", health)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, listener.host.strip("[]"), listener.port).start()
        except OSError:
            raise OSError(f"cannot listen on {listener}. Is another gateway running?") from None
        yield
    finally:
        await runner.cleanup()
