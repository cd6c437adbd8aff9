"""A reply that comes in pieces. The socket is read only as fast as the listener takes them."""

from collections.abc import AsyncIterator, Collection
from functools import partial

import aiohttp

from reach_server.adapters.http.client import Client
from reach_server.adapters.http.framing import Events, Lines
from reach_server.adapters.http.reply import ReplyReader
from reach_server.adapters.http.request import RequestBuilder
from reach_server.adapters.http.settings import HttpNode
from reach_server.adapters.http.transport import Response
from reach_server.adapters.interface import Dispatch, Listener, Reply
from reach_server.secrets.redaction import Redactor

_ACCEPT = "text/event-stream, application/x-ndjson, application/json"
_DONE = b"[DONE]"
"""How the APIs of language models end a stream."""


class HttpStream:
    def __init__(self, client: Client, node: HttpNode, declared: Collection[str]) -> None:
        self._client = client
        self._builder = RequestBuilder(client.url, node, declared, accept=_ACCEPT)
        self._reader = ReplyReader(node)

    async def __call__(self, dispatch: Dispatch) -> Reply:
        assert dispatch.listener
        await self._client.call(
            self._builder, self._reader, dispatch, partial(self._relay, dispatch.listener)
        )
        return Reply(None)

    async def _relay(self, listener: Listener, redactor: Redactor, response: aiohttp.ClientResponse) -> None:
        async for piece in _pieces(response, listener):
            if piece == _DONE:
                return
            one = Response(response.status, response.headers, piece)
            document = self._reader.accept(one, redactor, self._client.clock(), is_piece=True)
            reply = self._reader.output(document, redactor)
            if reply.value is not None or reply.unmapped or not reply.selected:
                await listener.take(reply)


async def _pieces(response: aiohttp.ClientResponse, listener: Listener) -> AsyncIterator[bytes]:
    framing = Events() if response.content_type == "text/event-stream" else Lines()
    async for packet in response.content.iter_any():
        listener.heard()
        for piece in framing.feed(packet):
            yield piece
    for piece in framing.feed(b""):
        yield piece
