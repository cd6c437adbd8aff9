"""OAuth2 client credentials. However many calls find the token stale, there is one request for a new one."""

import asyncio
import re
from collections import deque
from urllib.parse import quote_plus, urlencode

import msgspec
from multidict import CIMultiDict

from reach_server.adapters.http.credentials import OAuth2, basic_token
from reach_server.adapters.http.transport import Request, Transport
from reach_server.adapters.interface import Dispatch
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError, Reason
from reach_server.secrets.reference import reveal

_TIMEOUT = 10.0
_EARLY = 30.0


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


class Tokens:
    def __init__(self, settings: OAuth2, transport: Transport, clock: Clock) -> None:
        self._settings = settings
        self._transport = transport
        self._clock = clock
        # Earlier ones too: a slow reply can quote a token that has been replaced since.
        self._issued: deque[str] = deque(maxlen=4)
        self._stale_at = 0.0
        self._fetching: asyncio.Task[str] | None = None

    def secrets(self) -> list[str]:
        return [self._settings.client_secret.reveal(), self._basic_token(), *self._issued]

    async def current(self, connect_timeout: float) -> str:
        if self._clock() < self._stale_at:
            return self._issued[-1]
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch(connect_timeout))
            self._fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            # Shielded, because one caller's cancellation must not fail the others.
            return await asyncio.shield(self._fetching)
        except (ReachError, TimeoutError, ValueError) as error:
            detail = (
                f"token request: {error}" if isinstance(error, ReachError) else "token request: no token came"
            )
            message = "The gateway could not get a credential for the provider."
            raise ReachError(Reason.PROVIDER_FAILED, message, detail=detail) from None

    def refused(self, token: str) -> None:
        if token == self._issued[-1]:
            self._stale_at = 0

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    async def _fetch(self, connect_timeout: float) -> str:
        asked_at = self._clock()
        async with asyncio.timeout(_TIMEOUT):
            response = await self._transport.exchange(self._request(), Dispatch({}, "", connect_timeout))
        if response.status != 200:
            raise ReachError(Reason.PROVIDER_FAILED, f"HTTP {response.status}")
        grant = msgspec.json.decode(response.body, type=_Grant, strict=False)
        if not re.fullmatch(r"[ -~]+", grant.access_token):
            raise ValueError
        lifetime = grant.expires_in or 3600
        self._issued.append(grant.access_token)
        self._stale_at = asked_at + lifetime - min(_EARLY, lifetime / 10)
        return grant.access_token

    def _request(self) -> Request:
        settings = self._settings
        headers = CIMultiDict(
            {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        )
        form = {
            "grant_type": "client_credentials",
            "scope": " ".join(settings.scopes),
            "audience": settings.audience,
        }
        if settings.client_auth == "basic":
            headers["Authorization"] = f"Basic {self._basic_token()}"
        else:
            form |= {
                "client_id": reveal(settings.client_id),
                "client_secret": settings.client_secret.reveal(),
            }
        body = urlencode({name: value for name, value in form.items() if value}).encode()
        return Request("POST", str(settings.token_url.origin()), settings.token_url.raw_path, headers, body)

    def _basic_token(self) -> str:
        # RFC 6749, section 2.3.1: both parts are form-encoded first.
        settings = self._settings
        return basic_token(
            quote_plus(reveal(settings.client_id)), quote_plus(settings.client_secret.reveal())
        )
