"""Proves that a request comes from the gateway, and says on whose behalf."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import grpc
import jwt

from reach_client import _wire as wire
from reach_client._errors import Unauthenticated, from_rpc_error
from reach_client.v1 import reach_pb2 as pb
from reach_client.v1.reach_pb2_grpc import ReachServiceStub

if TYPE_CHECKING:
    from reach_client.v1.reach_pb2_grpc import ReachServiceAsyncStub

_CLOCK_SKEW = 5
_KEYS_STAY_FRESH = 1


@dataclass(frozen=True, kw_only=True)
class Caller:
    agent_id: str
    user_id: str
    call_id: str


class CallTokens:
    def __init__(self, gateway: grpc.aio.Channel, provider: str) -> None:
        self._stub = cast("ReachServiceAsyncStub", ReachServiceStub(gateway))
        self._provider = provider
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetch_time = float("-inf")

    async def verify(self, token: str, capability: str) -> Caller:
        """`token` is the `Reach-Call-Token` header. Raises `Unauthenticated`, or another `ReachError`."""
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token, key, ["ES256"], audience=self._provider, issuer="reach", leeway=_CLOCK_SKEW
            )
        except (jwt.InvalidTokenError, KeyError, UnicodeError):
            raise Unauthenticated("The call token is not valid for this provider now.") from None
        if claims["capability"] != capability:
            raise Unauthenticated("The call token is for another capability.")
        return Caller(agent_id=claims["agent_id"], user_id=claims["user_id"], call_id=claims["call_id"])

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        if key_id not in self._keys and time.monotonic() > self._fetch_time + _KEYS_STAY_FRESH:
            try:
                published = await self._stub.GetSigningKeys(
                    pb.GetSigningKeysRequest(), timeout=wire.CONTROL_TIMEOUT, wait_for_ready=True
                )
            except grpc.RpcError as error:
                raise from_rpc_error(error) from None
            self._keys = {key.key_id: key for key in jwt.PyJWKSet.from_json(published.jwks_json).keys}
            self._fetch_time = time.monotonic()
        return self._keys[key_id]
