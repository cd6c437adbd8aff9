"""An admitted call, with what it has been cleared to use."""

from msgspec import Struct

from reach_server.access.rights import Rights
from reach_server.ledger.hold import Hold
from reach_server.model.call import Call
from reach_server.pipeline.snapshot import Capability, Node, Snapshot


class Errand(Struct):
    call: Call
    snapshot: Snapshot
    capability: Capability
    nodes: list[Node]
    rights: Rights | None = None
    """`None` for a read that the gateway makes on its own authority."""
    write_id: str = ""
    hold: Hold | None = None
    same_arguments: bool = True
    """False for a repeat whose earlier call had other arguments outside `dedupe_on`."""
