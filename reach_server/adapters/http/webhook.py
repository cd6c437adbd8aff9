"""A URL that is told of something. Any 2xx is a delivery, whatever its body."""

import aiohttp

from reach_server.adapters.http.client import Client
from reach_server.adapters.http.reply import ReplyReader
from reach_server.adapters.http.request import RequestBuilder
from reach_server.adapters.http.settings import HttpNode, HttpProvider
from reach_server.adapters.interface import Dispatch
from reach_server.model.clock import Clock
from reach_server.model.limits import MAX_REPLY_BYTES
from reach_server.secrets.redaction import Redactor


class Webhook:
    def __init__(self, settings: HttpProvider, clock: Clock) -> None:
        node = HttpNode.model_construct(method="POST")
        self._client = Client(settings, clock)
        self._builder, self._reader = (
            RequestBuilder(settings.url, node, (), limit=2 * MAX_REPLY_BYTES),
            ReplyReader(node),
        )

    async def send(self, dispatch: Dispatch) -> None:
        await self._client.call(self._builder, self._reader, dispatch, _leave_unread)

    async def close(self) -> None:
        await self._client.close()


async def _leave_unread(redactor: Redactor, response: aiohttp.ClientResponse) -> None:
    pass
