"""One attempt over HTTP: build, sign, exchange, read."""

import random
from collections.abc import Collection
from functools import lru_cache, partial

from multidict import CIMultiDict
from yarl import URL

from reach_server.adapters.http.credentials import OAuth2
from reach_server.adapters.http.oauth import Tokens
from reach_server.adapters.http.reply import ReplyReader
from reach_server.adapters.http.request import RequestBuilder
from reach_server.adapters.http.settings import HttpNode, HttpProvider
from reach_server.adapters.http.transport import Request, Response, Transport
from reach_server.adapters.interface import Adapter, Dispatch, Reply, Route
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError
from reach_server.secrets.redaction import Redactor

_UNAUTHORISED = 401, 403


class HttpAdapter(Adapter):
    provider_settings = HttpProvider
    node_settings = HttpNode

    def __init__(self, settings: HttpProvider, clock: Clock) -> None:
        self._url = settings.url
        self._clock = clock
        self._idempotency_header = settings.idempotency_header
        self.drops_repeats = bool(settings.idempotency_header)
        tls, auth = settings.tls, settings.auth
        self._transport = Transport((lambda: tls.context) if tls else None)
        self._credential = Tokens(auth, self._transport, clock) if isinstance(auth, OAuth2) else auth
        self._redactor_of = lru_cache(maxsize=1)(Redactor)

    def route(self, settings: HttpNode, declared: Collection[str]) -> Route:
        return partial(self._send, RequestBuilder(self._url, settings, declared), ReplyReader(settings))

    async def is_healthy(self, url: str) -> bool:
        own = url.startswith("/")
        address = URL(str(self._url).rstrip("/") + url if own else url)
        request = Request("GET", str(address.origin()), address.raw_path_qs, CIMultiDict())
        # The credential goes to the provider's own URL, and nowhere else.
        exchange = self._exchange if address.origin() == self._url.origin() else self._transport.exchange
        response = await exchange(request, Dispatch({}, "", connect_timeout=5))
        return 200 <= response.status < 300

    async def close(self) -> None:
        if isinstance(self._credential, Tokens):
            self._credential.close()
        await self._transport.close()

    async def _send(self, builder: RequestBuilder, reader: ReplyReader, dispatch: Dispatch) -> Reply:
        request = await builder.build(dispatch.arguments)
        request.headers["traceparent"] = f"00-{dispatch.trace_id}-{random.getrandbits(64) | 1:016x}-00"
        if self._idempotency_header and dispatch.write_id:
            request.headers[self._idempotency_header] = dispatch.write_id
        response = await self._exchange(request, dispatch)
        secrets = tuple(self._credential.secrets()) if self._credential else ()
        try:
            return reader.read(response, self._redactor_of(secrets), self._clock())
        except ReachError as error:
            if response.status in _UNAUTHORISED and isinstance(self._credential, Tokens):
                error.credential = "stale"
            elif response.status == 401:
                error.credential = "wrong"
            raise

    async def _exchange(self, request: Request, dispatch: Dispatch) -> Response:
        if not isinstance(self._credential, Tokens):
            if self._credential:
                self._credential.sign(request, self._clock())
            return await self._transport.exchange(request, dispatch)
        token = await self._credential.current(dispatch.connect_timeout)
        request.headers["Authorization"] = f"Bearer {token}"
        response = await self._transport.exchange(request, dispatch)
        if response.status in _UNAUTHORISED:
            self._credential.refused(token)
        return response
