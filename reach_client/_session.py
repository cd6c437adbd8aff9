"""The blocking session. One can be shared between threads."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self, TypeVar

import grpc

from reach_client import _wire as wire
from reach_client._call import Call
from reach_client._call_state import deadline_in, time_left
from reach_client._errors import ReachError, Unauthenticated, from_rpc_error
from reach_client._types import Capability, Result, to_capability
from reach_client.v1 import reach_pb2 as pb
from reach_client.v1.reach_pb2_grpc import ReachServiceStub

T = TypeVar("T")


class Session(wire.SessionState[grpc.Channel]):
    """Shakes hands on entry, renews its token by itself, and ends the session on exit."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            channel = self._gateway
            if isinstance(channel, str):
                channel = stack.enter_context(grpc.insecure_channel(channel, wire.CHANNEL_OPTIONS))
            self._stub = ReachServiceStub(channel)
            self._renewing = threading.Lock()
            granted = self._shake_hands()
            self.id = granted.session_id
            self._accept(granted)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        # If the gateway cannot be told, the session expires by itself.
        with self._resources, suppress(grpc.RpcError):
            token, self._token = wire.bearer(self._token), ""
            self._stub.EndSession(pb.EndSessionRequest(), metadata=token, timeout=wire.CONTROL_TIMEOUT)

    def discover(self) -> list[Capability]:
        """Everything that this session may invoke."""
        found: list[Capability] = []
        request = pb.DiscoverRequest()
        while True:
            page = self._call(
                lambda token: self._stub.Discover(request, metadata=token, timeout=wire.CONTROL_TIMEOUT)
            )
            found += map(to_capability, page.capabilities)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def invoke(
        self,
        capability: str,
        arguments: wire.Arguments = None,
        *,
        idempotency_key: str = "",
        timeout: float | None = None,
    ) -> Result:
        """`arguments` is a mapping, or the model's JSON text as it came. Raises `ReachError`."""
        deadline = deadline_in(timeout)
        call = self.start(capability, arguments, idempotency_key=idempotency_key, timeout=timeout)
        return call._wait(time_left(deadline))

    def start(
        self,
        capability: str,
        arguments: wire.Arguments = None,
        *,
        idempotency_key: str = "",
        timeout: float | None = None,
        webhook: str = "",
    ) -> Call:
        """Returns at the call's first event. `timeout` bounds the call unless it becomes a durable one."""
        request = wire.invoke_request(capability, arguments, idempotency_key, webhook)
        call = Call(self, request=request)

        def send(token: wire.Metadata) -> None:
            stream = self._stub.Invoke(request, metadata=token, timeout=timeout)
            call._begin(stream, next(stream, None))

        self._call(send, may_write=True)
        return call

    def follow(self, call_id: str, after: int = 0) -> Call:
        """A durable call of this agent and user, from any session. `after` is the last `sequence` seen."""
        return Call(self, call_id, after)

    def _shake_hands(self) -> pb.HandshakeResponse:
        try:
            return self._stub.Handshake(self._terms, metadata=self._key, timeout=wire.CONTROL_TIMEOUT)
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None

    def _call(self, send: Callable[[wire.Metadata], T], *, may_write: bool = False) -> T:
        token = self._open_token()
        if self._is_due():
            with suppress(ReachError):
                token = self._renew(token)
        try:
            return _sent(send, token, may_write)
        except Unauthenticated:
            # The gateway sent nothing, so it is safe to ask again.
            return _sent(send, self._renew(token), may_write)

    def _renew(self, stale: str) -> str:
        with self._renewing:
            if self._token == stale:
                request = pb.RenewSessionRequest(token=stale)
                try:
                    self._accept(
                        self._stub.RenewSession(request, metadata=self._key, timeout=wire.CONTROL_TIMEOUT)
                    )
                except grpc.RpcError as error:
                    raise from_rpc_error(error) from None
            return self._token


def _sent(send: Callable[[wire.Metadata], T], token: str, may_write: bool) -> T:
    try:
        return send(wire.bearer(token))
    except grpc.RpcError as error:
        raise from_rpc_error(error, may_have_written=may_write) from None
