"""The settings of a capability that say what to do when its call fails."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from reach_server.expressions.lookup import Lookup
from reach_server.expressions.selector import SelectorSetting
from reach_server.model.settings import Duration, Settings


class Verify(Lookup):
    """A read that tells whether an unknown write happened."""

    happened: SelectorSetting
    select: SelectorSetting | None = None
    settle_after: Duration = 300


class CacheFallback(Settings):
    cache: Duration
    after: Duration | None = None


class CapabilityFallback(Lookup):
    after: Duration | None = None


def _kind(data: Any) -> str:
    return "(other)" if isinstance(data, dict) and data.keys() & {"capability", "arguments"} else "(cache)"


Fallback = Annotated[
    Annotated[CacheFallback, Tag("(cache)")] | Annotated[CapabilityFallback, Tag("(other)")],
    Discriminator(_kind),
]
