"""Runs an ASGI application for one aiohttp request, whose body has been read."""

import asyncio
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from aiohttp import web

Event = MutableMapping[str, Any]

# aiohttp tells of a closed connection only by cancelling handlers, and then those of every route.
_LOOK_EVERY = 0.25


class AsgiExchange:
    def __init__(
        self, request: web.Request, body: bytes, headers: Mapping[str, str], *, report_disconnect: bool
    ) -> None:
        """`headers` are added to the response."""
        self._request = request
        self._unread: bytes | None = body
        self._report_disconnect = report_disconnect
        self._headers = list(headers.items())
        self._status = 500
        self.response: web.StreamResponse | None = None

    def scope(self, **state: object) -> Event:
        request = self._request
        return {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": b"",
            "headers": [(name.lower(), value) for name, value in request.raw_headers],
            "state": state,
        }

    async def receive(self) -> Event:
        if self._unread is not None:
            body, self._unread = self._unread, None
            return {"type": "http.request", "body": body}
        while self._request.transport or not self._report_disconnect:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY)
        return {"type": "http.disconnect"}

    async def send(self, event: Event) -> None:
        if event["type"] == "http.response.start":
            self._status = event["status"]
            self._headers += [(name.decode(), value.decode()) for name, value in event.get("headers", ())]
        elif self.response is None and not event.get("more_body"):
            self.response = web.Response(status=self._status, headers=self._headers, body=event.get("body"))
        else:
            with suppress(ConnectionError):  # It is for `receive` to tell.
                if self.response is None:
                    self.response = web.StreamResponse(status=self._status, headers=self._headers)
                    await self.response.prepare(self._request)
                await self.response.write(event.get("body", b""))
