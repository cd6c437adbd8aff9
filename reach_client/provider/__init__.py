"""Serves Python functions as capabilities. The client's own wheel needs its `provider` extra for this."""

import asyncio
import json
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Literal, TypeVar

from aiohttp import web

from reach_client import _wire as wire
from reach_client._heartbeat import Heartbeat
from reach_client.provider._call_tokens import Caller, CallTokens
from reach_client.provider._function import Function
from reach_client.provider._serving import Handler

__all__ = ["CallTokens", "Caller", "Provider"]

F = TypeVar("F", bound=Callable[..., Any])


class Provider:
    """`key` is its heartbeat key, and the key of its agent if it calls on. Only its gateway can call it."""

    def __init__(
        self,
        name: str,
        gateway: str = wire.DEFAULT_ADDRESS,
        *,
        key: str,
        check: Callable[[], bool | Awaitable[bool]] = lambda: True,
    ) -> None:
        self._name, self._gateway, self._key, self._check = name, gateway, key, check
        self._functions: dict[str, Function] = {}

    def capability(
        self,
        name: str,
        *,
        effect: Literal["read", "idempotent", "write"] = "write",
        require: Sequence[str] | None = None,
    ) -> Callable[[F], F]:
        """Its parameters are the arguments, bar one of the type `Caller`, `Session` or `AsyncSession`."""

        def register(function: F) -> F:
            self._functions[name] = Function(function, name, effect, require)
            return function

        return register

    def contracts(self) -> str:
        """The entries for the gateway's `capabilities`, as YAML."""
        lines = []
        for name, function in self._functions.items():
            node = {"providers": [self._name], "method": "POST", "path": f"/{name}"}
            settings = function.contract() | {"nodes": [node]}
            lines += [
                f"  {name}:",
                *(f"    {key}: {json.dumps(v, ensure_ascii=False)}" for key, v in settings.items()),
            ]
        return "\n".join(lines) + "\n"

    @asynccontextmanager
    async def serving(self, port: int, host: str = "127.0.0.1") -> AsyncIterator[None]:
        """Listens, and keeps the heartbeat going."""
        async with AsyncExitStack() as stack:
            handler = await stack.enter_async_context(
                Handler.open(self._gateway, self._name, self._key, self._functions)
            )
            application = web.Application(client_max_size=8 << 20)
            application.router.add_post("/{capability}", handler.handle)
            runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, host, port).start()
            await stack.enter_async_context(
                Heartbeat(self._gateway, provider=self._name, key=self._key, check=self._check)
            )
            yield

    def run(self, port: int, host: str = "127.0.0.1") -> None:
        """Serves until SIGTERM or Ctrl-C."""

        async def main() -> None:
            stopped = asyncio.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            async with self.serving(port, host):
                await stopped.wait()

        asyncio.run(main())
