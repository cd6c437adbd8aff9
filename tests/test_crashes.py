"""The ledger's promise when the gateway dies, or its disk fails."""

import signal
import sqlite3

import pytest

from reach_client import Session
from reach_server.store.durable import DurableStore
from tests.support.gateway import KEY, capability, configuration, refusal, write_configuration
from tests.support.loop import eventually
from tests.support.programs import running
from tests.support.provider import free_port, hang, receipt


@pytest.mark.parametrize("key", ["k", ""], ids=["keyed", "keyless"])
@pytest.mark.filterwarnings("ignore::reach_client.ReplayWarning")
def test_kill_9_loses_no_outcome_and_frees_no_claim(tmp_path, api, start, clock, pool, key):
    port = free_port()
    config = configuration({"api": {"url": api.url}}, {"do": capability(effect="write")})
    file = write_configuration(tmp_path, config | {"server": {"grpc": f"127.0.0.1:{port}"}})

    def charge(session, order):
        return session.invoke("do", {"order": order}, idempotency_key=key and order)

    with (
        running(["reach", "serve", "--config", file], port) as process,
        Session(f"127.0.0.1:{port}", key=KEY) as session,
    ):
        api.answer(hang, receipt)
        cut_off = pool.submit(refusal, charge, session, "sent")
        eventually(lambda: api.seen)
        acknowledged = charge(session, "done")
        process.send_signal(signal.SIGKILL)
        assert cut_off.result().advice == "verify"
    clock.advance(6)
    gateway = start(config)
    session = gateway.session()
    assert charge(session, "done").output == acknowledged.output
    assert refusal(charge, session, "sent").reason == "OUTCOME_UNKNOWN"
    assert [seen.json["order"] for seen in api.seen] == ["sent", "done"]
    assert [claim.arguments_json for claim in gateway.open_claims()] == ['{"order":"sent"}']


@pytest.fixture
def disk(monkeypatch):
    class Disk:
        full = False

    write = DurableStore._write

    async def unless_full(store, batch):
        if Disk.full:
            raise sqlite3.OperationalError("database or disk is full")
        return await write(store, batch)

    monkeypatch.setattr(DurableStore, "_write", unless_full)
    return Disk


def test_a_write_that_cannot_be_claimed_is_not_sent(serve, api, disk):
    gateway, disk.full = serve(effect="write"), True
    error = gateway.refusal("do", idempotency_key="k")
    assert (error.reason, error.delivery, api.seen) == ("STORE_UNAVAILABLE", "not_sent", [])
    disk.full = False
    assert not gateway.invoke("do", idempotency_key="k").replayed


def test_an_outcome_that_cannot_be_stored_is_unknown_until_it_can(serve, api, disk):
    def fill_the_disk(request):
        disk.full = True
        return receipt(request)

    api.answer(fill_the_disk)
    gateway = serve(effect="write")
    assert gateway.refusal("do", idempotency_key="k").reason == "OUTCOME_UNKNOWN"
    disk.full = False
    eventually(lambda: not gateway.open_claims())
    assert (gateway.invoke("do", idempotency_key="k").replayed, len(api.seen)) == (True, 1)
