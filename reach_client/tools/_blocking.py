"""Lets code that is written for an `AsyncSession` run on a `Session`, with no event loop and no thread.

Each method here blocks where the real one would suspend, so a coroutine over them ends in one step.
"""

from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar, cast

from reach_client._async_session import AsyncSession
from reach_client._call import Call
from reach_client._session import Session

T = TypeVar("T")

_WAITING = {"catalogue", "discover", "read_result", "start", "_whole", "status", "cancel"}


def awaitable(session: Session) -> AsyncSession:
    return cast(AsyncSession, _Awaitable(session))


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as ended:
        return cast(T, ended.value)
    coroutine.close()
    raise RuntimeError("A blocking session cannot wait for an event loop.")


class _Awaitable:
    """A session or a call."""

    def __init__(self, blocking: Session | Call) -> None:
        self._blocking: Any = blocking

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._blocking, name)

        async def wait(*arguments: Any, **options: Any) -> Any:
            outcome = member(*arguments, **options)
            return _Awaitable(outcome) if isinstance(outcome, Call) else outcome

        return wait if name in _WAITING else member

    def follow(self, call_id: str, **options: Any) -> "_Awaitable":
        return _Awaitable(self._blocking.follow(call_id, **options))

    async def events(self, timeout: float | None) -> AsyncIterator[Any]:
        for event in self._blocking.events(timeout):
            yield event
