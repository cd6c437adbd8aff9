"""Cuts a body into server-sent events or lines, wherever its packets happen to end."""

from collections.abc import Iterator
from typing import NamedTuple

from reach_server.model.errors import Delivery, ReachError, Reason
from reach_server.model.limits import MAX_CHUNK_BYTES

_BOM = b"\xef\xbb\xbf"


class Piece(NamedTuple):
    data: bytes
    is_error: bool = False


class Lines:
    """Each line that is not blank is a piece."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False
        self._at_start = True

    def feed(self, packet: bytes) -> Iterator[Piece]:
        """An empty packet says that the body has ended."""
        if not packet:
            yield from self._rest()
            return
        rest = packet.removeprefix(b"\n") if self._after_cr else packet
        self._after_cr = packet.endswith(b"\r")
        for part in rest.splitlines(keepends=True):
            self._partial += part
            _check_size(self._partial)
            if part.endswith((b"\n", b"\r")):
                yield from self._take(self._whole_line())

    def _whole_line(self) -> bytes:
        line = bytes(self._partial).rstrip(b"\r\n").removeprefix(_BOM if self._at_start else b"")
        self._partial, self._at_start = bytearray(), False
        return line

    def _take(self, line: bytes) -> Iterator[Piece]:
        if line.startswith((b"data: {", b"data:{")):
            # As text it would get past `hide`.
            message = "The provider sends server-sent events, but its content type is not text/event-stream."
            raise ReachError(Reason.PROVIDER_FAILED, message, delivery=Delivery.UNKNOWN)
        if line and not line.isspace():
            yield Piece(line)

    def _rest(self) -> Iterator[Piece]:
        return self._take(self._whole_line())


class Events(Lines):
    """The data of each server-sent event is a piece. Of its name, only `error` matters."""

    def __init__(self) -> None:
        super().__init__()
        self._data, self._is_error = bytearray(), False

    def _take(self, line: bytes) -> Iterator[Piece]:
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
            _check_size(self._data)
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif not line:
            piece = Piece(bytes(self._data[:-1]), self._is_error)
            self._data, self._is_error = bytearray(), False
            if any(piece):
                yield piece

    def _rest(self) -> Iterator[Piece]:
        if self._partial.startswith(b"data"):
            message = "The provider's stream ended in the middle of an event."
            raise ReachError(Reason.PROVIDER_FAILED, message, delivery=Delivery.UNKNOWN)
        return self._take(b"")


def _check_size(piece: bytearray) -> None:
    if len(piece) > MAX_CHUNK_BYTES:
        message = f"One chunk of the provider's stream is over the limit of {MAX_CHUNK_BYTES} bytes."
        raise ReachError(Reason.TOO_LARGE, message, delivery=Delivery.UNKNOWN)
