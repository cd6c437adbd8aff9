"""Scores the nodes, and spreads calls over the good ones: always picking the best would swamp it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random
from typing import Protocol, TypeVar

from reach_server.model.clock import Clock
from reach_server.routing.window import Window

_GOOD = 0.5
"""A node is good if it scores at least this share of the best."""
_SAMPLE_EVERY = 50
_OTHER_ZONE = 0.4
_LATENCY_NOISE = 0.025
"""Added to every latency, so that 1 ms against 3 ms counts for little."""


class Candidate(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def provider(self) -> str: ...
    @property
    def priority(self) -> int: ...
    @property
    def max_concurrency(self) -> int: ...
    @property
    def in_other_zone(self) -> bool: ...


C = TypeVar("C", bound=Candidate)


class Router:
    def __init__(self, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._random = random
        self._windows: defaultdict[str, Window] = defaultdict(Window)
        self._in_flight: Counter[str] = Counter()
        self._picks: Counter[str] = Counter()

    def pick(self, capability: str, nodes: Sequence[C], *, may_sample: bool) -> C:
        if len(nodes) == 1:
            return nodes[0]
        scores = self._scores(nodes)
        bar = max(scores) * _GOOD
        if may_sample and (bad := [node for node, score in zip(nodes, scores, strict=True) if score < bar]):
            self._picks[capability] += 1
            if self._picks[capability] % _SAMPLE_EVERY == 0:
                return min(bad, key=lambda node: self._windows[node.id].last_tried)
        return self._random.choices(nodes, [score if score >= bar else 0 for score in scores])[0]

    def begin(self, node: Candidate) -> None:
        self._in_flight[node.provider] += 1
        self._windows[node.id].last_tried = self._clock()

    def end(self, node: Candidate, seconds: float, good: bool | None) -> None:
        """`good` is `None` for an attempt that says nothing about the node."""
        self._in_flight[node.provider] -= 1
        if good is not None:
            self._windows[node.id].add(self._clock(), good, seconds)

    def _scores(self, nodes: Sequence[Candidate]) -> list[float]:
        now, windows = self._clock(), [self._windows[node.id] for node in nodes]
        for window in windows:
            window.slide(now)
        # An untried node is taken to be as fast as the fastest, so that it gets tried.
        fastest = min((window.latency for window in windows if window.latency is not None), default=0)
        return [
            node.priority
            * window.success**4
            / (max(window.latency or 0, fastest) + _LATENCY_NOISE)
            * max(1 - self._in_flight[node.provider] / node.max_concurrency, 0.01)
            * (_OTHER_ZONE if node.in_other_zone else 1)
            for node, window in zip(nodes, windows, strict=True)
        ]
