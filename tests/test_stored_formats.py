"""What each format stored must open in every later version. The files in `states/` are never rewritten."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from reach_server.store.table import SCHEMA
from tests.support.gateway import capability, configuration, refusal
from tests.support.provider import reply

STATES = sorted(Path(__file__).with_name("states").glob("format-*.json"))


def shop(url):
    poll = {"poll": {"id": "id", "path": "/do/{id}", "done": "done"}}
    capabilities = {
        "charge": capability(effect="write"),
        "refund": capability(effect="write", approval="always"),
        "export": capability(effect="write", mode="task", node=poll),
        "remind": capability(effect="write", delivery_window={"days": ["mon"], "zone": "UTC"}),
    }
    return configuration({"api": {"url": url}}, capabilities, server={"key_retention": "7d"})


@pytest.mark.filterwarnings("ignore::reach_client.ReplayWarning")
@pytest.mark.parametrize("file", STATES, ids=lambda file: file.stem)
def test_a_stored_ledger_and_its_waiting_calls_open_whole(start, api, clock, tmp_path, file):
    state = json.loads(file.read_text())
    (tmp_path / ".reach").mkdir()
    with closing(sqlite3.connect(tmp_path / ".reach/durable.db")) as database, database:
        database.executescript(f"{SCHEMA}; PRAGMA user_version = {file.stem.removeprefix('format-')}")
        rows = [(key, value.encode(), float(expires)) for key, value, expires in state["entries"]]
        database.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
    clock.advance(state["time"] - clock())
    api.answer(reply({"done": True}))
    gateway = start(shop(api.url))
    assert gateway.invoke("charge", {"cents": 1}, idempotency_key="done").output == {"price": 1.1}
    assert gateway.invoke("charge", '{"cents": 1.0}').replayed
    assert refusal(gateway.invoke, "charge", {"cents": 2}, idempotency_key="new").reason == "OUTCOME_UNKNOWN"
    calls = {name: gateway.default.follow(call_id) for name, call_id in state["calls"].items()}
    gateway.answer(calls["refund"], approved=True)
    assert [calls[name].result().output for name in ("refund", "export")] == [{"done": True}] * 2
    clock.advance(calls["remind"].status().resume_time.timestamp() - clock())
    assert calls["remind"].result().output == {"done": True}
    assert [seen.json for seen in api.seen if seen.method == "POST"] == [{"cents": 3}, {"cents": 4}]
