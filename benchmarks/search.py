"""How long a search over 10,000 capabilities takes, as a client sees it."""

import argparse
import json
import secrets
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import grpc

from benchmarks.processes import free_port, program, running
from reach_client.v1 import reach_pb2, reach_pb2_grpc

CAPABILITIES, SEARCHES, PAGE = 10_000, 1000, 10
VERBS = ["get", "list", "create", "update", "delete", "search"]
# Python's own manual: English that is always at hand. It keeps to one subject, so each word matches much.
PROSE = [word for word in " ".join(topics.values()).split() if word.isalpha()]


def phrase(random: Random, length: int) -> list[str]:
    start = random.randrange(len(PROSE) - length)
    return PROSE[start : start + length]


def configuration(random: Random, port: int, model: str | None) -> dict[str, object]:
    capabilities = {
        f"service{index // 50}.{random.choice(VERBS)}_{random.choice(PROSE)}_{index}": {
            "description": " ".join(phrase(random, 25)),
            "effect": "read",
            "input": dict.fromkeys(phrase(random, 3), "string"),
            "nodes": [{"providers": ["api"], "method": "POST", "path": "/"}],
        }
        for index in range(CAPABILITIES)
    }
    return {
        "server": {"grpc": f"127.0.0.1:{port}"} | ({"search": {"model": model}} if model else {}),
        "agents": {"bench": {"key": {"env": "BENCH_KEY"}, "roles": ["all"]}},
        "roles": {"all": {"allow": [{"capabilities": ["*"]}]}},
        "providers": {"api": {"url": f"http://127.0.0.1:{free_port()}"}},
        "capabilities": capabilities,
    }


def measure(channel: grpc.Channel, key: str, random: Random, hybrid: bool) -> None:
    stub = reach_pb2_grpc.ReachServiceStub(channel)
    token = stub.Handshake(reach_pb2.HandshakeRequest(), metadata=[("authorization", f"Bearer {key}")]).token

    def discover(**fields: str) -> reach_pb2.DiscoverResponse:
        request = reach_pb2.DiscoverRequest(page_size=PAGE, **fields)
        return stub.Discover(request, metadata=[("authorization", f"Bearer {token}")])

    def milliseconds(**fields: str) -> float:
        began = time.perf_counter()
        discover(**fields)
        return (time.perf_counter() - began) * 1000

    def report(name: str, times: list[float]) -> None:
        slow = statistics.quantiles(times, n=20)[-1]
        print(f"{name:18} {statistics.median(times):6.1f} ms median {slow:6.1f} ms p95")

    began = time.perf_counter()
    print(f"{'first search':18} {milliseconds(query='list') / 1000:6.1f} s")
    if hybrid:
        # Only a ranking by meaning answers a word that no capability has.
        while not discover(query="zebra").capabilities:
            time.sleep(0.5)
        print(f"{'all embedded':18} {time.perf_counter() - began:6.1f} s")
    queries = [" ".join([random.choice(VERBS), *phrase(random, 11)]) for _ in range(SEARCHES)]
    report("search", [milliseconds(query=query) for query in queries])
    version = discover().catalogue_version
    report("unchanged version", [milliseconds(known_version=version) for _ in range(SEARCHES)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="an embedding model on the hub, such as Xenova/all-MiniLM-L6-v2")
    model = parser.parse_args().model
    random, port, key = Random(0), free_port(), secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "reach.yaml"
        file.write_text(json.dumps(configuration(random, port, model), indent=1))
        with (
            running(port, program("reach"), "serve", "--config", file, BENCH_KEY=key) as gateway,
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
        ):
            idle = gateway.memory_info().rss
            measure(channel, key, random, hybrid=bool(model))
            print(f"{'memory':18} {idle / 1e6:6.0f} MB idle, {gateway.memory_info().rss / 1e6:.0f} MB after")


if __name__ == "__main__":
    main()
