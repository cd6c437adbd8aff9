"""One page of what a session may invoke."""

from typing import NamedTuple

from reach_server.model.call import Caller
from reach_server.pipeline.attempts import Attempts
from reach_server.pipeline.snapshot import Capability, Node, Snapshot

_DEFAULT_PAGE, _MAX_PAGE = 100, 1000
# In characters. Even at four bytes each, a page fits the 4 MiB that a gRPC client takes by default.
_MAX_PAGE_SIZE = 750_000


class Asked(NamedTuple):
    query: str
    after: str
    page_size: int
    known_version: str


class Listing(NamedTuple):
    capability: Capability
    output_schema_json: str
    groups: list[str]
    available: bool


class Page(NamedTuple):
    listings: list[Listing]
    more: bool


async def discover(snapshot: Snapshot, attempts: Attempts, caller: Caller, asked: Asked) -> Page:
    after, count = asked.after, asked.page_size
    count = min(count, _MAX_PAGE) if count > 0 else _DEFAULT_PAGE
    found: list[tuple[Capability, str, list[str], list[Node]]] = []
    size, more = 0, False
    for capability, rights in snapshot.visible(caller, after):
        output = capability.output.schema_json(rights.hidden())
        size += len(output) + len(capability.input.schema_json) + len(capability.description)
        if more := len(found) == count or (bool(found) and size > _MAX_PAGE_SIZE):
            break
        found.append((capability, output, sorted(rights.groups), capability.nodes_for(rights)))
    usable = set(await attempts.usable([node for *_, nodes in found for node in nodes]))
    listings = [
        Listing(capability, output, groups, not usable.isdisjoint(nodes))
        for capability, output, groups, nodes in found
    ]
    return Page(listings, more)
