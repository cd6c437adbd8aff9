"""Messages for webhooks. Each is stored with the change that it tells of, and stays until it is delivered."""

import uuid

import msgspec
from msgspec import Struct, structs

from reach_server.durable.agenda import Agenda
from reach_server.model.clock import Clock
from reach_server.model.values import Json, dump_json, exact_number
from reach_server.store.interface import Put, Store


class Message(Struct, frozen=True):
    id: str
    webhook: str
    time: float
    trace_id: str
    body: dict[str, Json]
    due_time: float


_decode = msgspec.json.Decoder(Message, float_hook=exact_number).decode


class Outbox:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.agenda = Agenda(store, "message")
        self._store = store
        self._clock = clock

    def post(self, webhook: str, trace_id: str, body: dict[str, Json]) -> list[Put]:
        now = self._clock()
        return self._stored(Message(str(uuid.uuid4()), webhook, now, trace_id, body, now))

    async def find(self, message_id: str) -> Message | None:
        (stored,) = await self._store.get(f"outbox/{message_id}")
        return _decode(stored) if stored else None

    async def postpone(self, message: Message, until: float) -> None:
        await self._store.commit(*self._stored(structs.replace(message, due_time=until)))

    async def remove(self, message: Message) -> None:
        await self._store.commit(Put(f"outbox/{message.id}", None))

    def _stored(self, message: Message) -> list[Put]:
        return [
            Put(f"outbox/{message.id}", dump_json(message)),
            self.agenda.reminder(message.id, message.due_time),
        ]
