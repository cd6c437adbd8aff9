"""The settings of a capability for what the pipeline does around its attempts."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from reach_server.expressions.lookup import Lookup
from reach_server.expressions.selector import SelectorSetting
from reach_server.model.settings import Duration, Settings, Text, name_of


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


class PersonFallback(Settings):
    person: Annotated[Text, name_of("human provider")]


class Merge(Settings):
    on: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    within: Duration


def _kind(data: Any) -> str:
    if isinstance(data, dict) and "person" in data:
        return "(human)"
    return "(other)" if isinstance(data, dict) and data.keys() & {"capability", "arguments"} else "(cache)"


Fallback = Annotated[
    Annotated[CacheFallback, Tag("(cache)")]
    | Annotated[CapabilityFallback, Tag("(other)")]
    | Annotated[PersonFallback, Tag("(human)")],
    Discriminator(_kind),
]
