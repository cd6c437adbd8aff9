"""What a seed decides: who calls what and when, and which nodes are faulty in each half."""

from random import Random
from typing import NamedTuple

SECONDS, CALLS, CALLERS = 120, 3000, 20
HEALTHY_SECONDS, TIMEOUT = 0.05, 10
WRITE = "payment"
NODES = {"order": range(7), "stock": range(7, 14), WRITE: range(14, 20)}
FAULTS = ["refuse"] * 2 + ["hang"] + ["flaky"] * 2 + ["slow"] * 3


class Call(NamedTuple):
    time: float
    caller: int
    capability: str
    id: int


def calls(seed: int) -> list[Call]:
    random = Random(f"calls {seed}")
    kinds = [WRITE if n % 10 == 0 else random.choice(["order", "stock"]) for n in range(CALLS)]
    times = sorted(random.uniform(0, SECONDS) for _ in range(CALLS))
    random.shuffle(kinds)
    return [Call(times[n], n % CALLERS, kinds[n], n) for n in range(CALLS)]


def faults(seed: int) -> tuple[dict[int, str], dict[int, str]]:
    nodes = Random(f"faults {seed}").sample(range(20), 2 * len(FAULTS))
    return dict(zip(nodes, FAULTS, strict=False)), dict(zip(reversed(nodes), FAULTS, strict=False))
