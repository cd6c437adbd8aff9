"""A durable call, and the keys around it.

call/ID              the call
event/ID/NUMBER      what its watchers hear
mail/ID/NAME         what others tell it: a cancellation, a callback, a webhook to add
ticket/ID            it waits for a person
due/call/TIME/ID     when the scheduler takes it up
"""

from msgspec import Struct

from reach_server.model.call import Call, Effect
from reach_server.model.events import Accepted, Progress
from reach_server.model.values import Json
from reach_server.model.wait import Approval, Deferral, Question, Wait


class Answer(Struct, frozen=True):
    operator: str
    accepted: bool
    output: Json
    note: str


class DurableCall(Struct, frozen=True, kw_only=True):
    call: Call
    effect: Effect
    write_id: str
    claimed: bool
    """It has a claim in the ledger, which alone says whether it has been sent."""
    wait: Wait | None = None
    """`None` once `call` has its outcome or its failure."""
    since: float = 0
    wake_time: float = 0
    sequence: int = 0
    progress: Progress | None = None
    chunk_bytes: int = 0
    refused_since: float | None = None
    answer: Answer | None = None
    approved: tuple[str, ...] = ()
    """The desks that have said yes."""

    @property
    def ticket(self) -> Approval | Question | None:
        return self.wait if isinstance(self.wait, Approval | Question) and not self.answer else None


def accepted(wait: Wait) -> Accepted:
    """A wait, as its caller is told of it."""
    if isinstance(wait, Deferral):
        return Accepted("deferred", wait.until)
    return Accepted("awaiting_person" if isinstance(wait, Approval | Question) else "running")
