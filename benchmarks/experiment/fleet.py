"""Twenty providers on loopback. None drops a repeat, and each counts the writes that it makes."""

import asyncio
import socket
from collections import Counter
from random import Random

from aiohttp import web

from benchmarks.experiment.plan import HEALTHY_SECONDS


class Node:
    def __init__(self, random: Random, written: Counter[int]) -> None:
        self._random, self._written = random, written
        self._fault = ""
        self._runner: web.ServerRunner | None = None
        # Bound and not listening: the port stays ours while the node refuses connections.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]

    async def become(self, fault: str) -> None:
        self._fault = fault
        if fault == "refuse" and self._runner:
            await self._runner.cleanup()
            self._runner = None
        elif fault != "refuse" and not self._runner:
            server = web.Server(self._handle, handler_cancellation=True, access_log=None)
            self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, reuse_port=True).start()

    async def close(self) -> None:
        await self.become("refuse")
        self._reserved.close()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        fault, random = self._fault, self._random
        body = await request.json() if request.method == "POST" else None
        await asyncio.sleep(HEALTHY_SECONDS * random.uniform(0.8, 1.2) * (10 if fault == "slow" else 1))
        fails = fault == "hang" or (fault == "flaky" and random.random() < 0.25)
        if body and (not fails or random.random() < 0.5):
            self._written[body["id"]] += 1
        if fault == "hang":
            await asyncio.Event().wait()
        return web.json_response({"ok": not fails}, status=500 if fails else 200)


class Fleet:
    def __init__(self, seed: int) -> None:
        self.written: Counter[int] = Counter()
        self.nodes = [Node(Random(f"node {seed} {n}"), self.written) for n in range(20)]

    async def set_faults(self, faults: dict[int, str]) -> None:
        await asyncio.gather(*(node.become(faults.get(n, "")) for n, node in enumerate(self.nodes)))

    async def close(self) -> None:
        await asyncio.gather(*(node.close() for node in self.nodes))
