"""The asyncio session. One can be shared between tasks."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Self, TypeVar, cast

import grpc

from reach_client import _wire as wire
from reach_client._async_call import AsyncCall
from reach_client._call_state import deadline_in, time_left
from reach_client._errors import ReachError, Unauthenticated, from_rpc_error
from reach_client._types import Capability, Result, to_capability
from reach_client.v1 import reach_pb2 as pb
from reach_client.v1.reach_pb2_grpc import ReachServiceStub

if TYPE_CHECKING:
    from reach_client.v1.reach_pb2_grpc import ReachServiceAsyncStub

T = TypeVar("T")


class AsyncSession(wire.SessionState[grpc.aio.Channel]):
    """Shakes hands on entry, renews its token by itself, and ends the session on exit."""

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            channel = self._gateway
            if isinstance(channel, str):
                channel = await stack.enter_async_context(
                    grpc.aio.insecure_channel(channel, wire.CHANNEL_OPTIONS)
                )
            self._stub = cast("ReachServiceAsyncStub", ReachServiceStub(channel))
            self._renewal: asyncio.Task[None] | None = None
            granted = await self._shake_hands()
            self.id = granted.session_id
            self._accept(granted)
            self._resources = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._resources:
            token, self._token = wire.bearer(self._token), ""
            # If the gateway cannot be told, the session expires by itself.
            with suppress(grpc.RpcError):
                await self._stub.EndSession(
                    pb.EndSessionRequest(), metadata=token, timeout=wire.CONTROL_TIMEOUT
                )

    async def discover(self) -> list[Capability]:
        """Everything that this session may invoke."""
        found: list[Capability] = []
        request = pb.DiscoverRequest()
        while True:
            page = await self._call(
                lambda token: self._stub.Discover(request, metadata=token, timeout=wire.CONTROL_TIMEOUT)
            )
            found += map(to_capability, page.capabilities)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def invoke(
        self,
        capability: str,
        arguments: wire.Arguments = None,
        *,
        idempotency_key: str = "",
        timeout: float | None = None,
    ) -> Result:
        """`arguments` is a mapping, or the model's JSON text as it came. Raises `ReachError`."""
        deadline = deadline_in(timeout)
        call = await self.start(capability, arguments, idempotency_key=idempotency_key, timeout=timeout)
        return await call._wait(time_left(deadline))

    async def start(
        self,
        capability: str,
        arguments: wire.Arguments = None,
        *,
        idempotency_key: str = "",
        timeout: float | None = None,
        webhook: str = "",
    ) -> AsyncCall:
        """Returns at the call's first event. `timeout` bounds the call unless it becomes a durable one."""
        request = wire.invoke_request(capability, arguments, idempotency_key, webhook)
        call = AsyncCall(self, request=request)

        async def send(token: wire.Metadata) -> None:
            stream = self._stub.Invoke(request, metadata=token, timeout=timeout)
            call._begin(stream, await stream.read() or None)

        await self._call(send, may_write=True)
        return call

    def follow(self, call_id: str, after: int = 0) -> AsyncCall:
        """A durable call of this agent and user, from any session. `after` is the last `sequence` seen."""
        return AsyncCall(self, call_id, after)

    async def _shake_hands(self) -> pb.HandshakeResponse:
        try:
            return await self._stub.Handshake(self._terms, metadata=self._key, timeout=wire.CONTROL_TIMEOUT)
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None

    async def _call(self, send: Callable[[wire.Metadata], Awaitable[T]], *, may_write: bool = False) -> T:
        token = self._open_token()
        if self._is_due():
            with suppress(ReachError):
                token = await self._renew(token)
        try:
            return await _sent(send, token, may_write)
        except Unauthenticated:
            # The gateway sent nothing, so it is safe to ask again.
            return await _sent(send, await self._renew(token), may_write)

    async def _renew(self, stale: str) -> str:
        if self._token == stale:
            if self._renewal is None or self._renewal.done():
                self._renewal = asyncio.create_task(self._replace_token())
            # Shielded: a renewal that is cancelled half-way would lose the only token that works.
            await asyncio.shield(self._renewal)
        return self._token

    async def _replace_token(self) -> None:
        request = pb.RenewSessionRequest(token=self._token)
        try:
            self._accept(
                await self._stub.RenewSession(request, metadata=self._key, timeout=wire.CONTROL_TIMEOUT)
            )
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None


async def _sent(send: Callable[[wire.Metadata], Awaitable[T]], token: str, may_write: bool) -> T:
    try:
        return await send(wire.bearer(token))
    except grpc.RpcError as error:
        raise from_rpc_error(error, may_have_written=may_write) from None
