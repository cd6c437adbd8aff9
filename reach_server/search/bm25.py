"""Okapi BM25, with Lucene's weight for a rare term. In plain Python, so that it needs no numpy."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from reach_server.search.terms import query_terms, terms

_K1, _B = 1.2, 0.75

Subset = dict[int, float]
"""Some of the documents, each with how much its length counts against it."""


class Bm25:
    def __init__(self, documents: Sequence[str]) -> None:
        self._lengths: list[int] = []
        # For each term, the documents that have it, grouped by how often they do.
        self._postings: dict[str, dict[int, list[int]]] = {}
        for position, document in enumerate(documents):
            counts = Counter(terms(document))
            self._lengths.append(counts.total())
            for term, count in counts.items():
                if term not in self._postings:
                    self._postings[term] = defaultdict(list)
                self._postings[term][count].append(position)

    def subset(self, positions: Collection[int]) -> Subset:
        total = sum(self._lengths[position] for position in positions) or 1
        per_term = _K1 * _B * len(positions) / total
        return {position: _K1 * (1 - _B) + per_term * self._lengths[position] for position in positions}

    def scores(self, query: str, among: Subset | None = None) -> dict[int, float]:
        """By position, for the documents that match. Those outside `among` have no bearing on any score."""
        among = self._all if among is None else among
        scores: dict[int, float] = {}
        for term in query_terms(query):
            groups = self._postings.get(term, {})
            if len(among) < len(self._lengths):
                groups = {count: list(filter(among.__contains__, group)) for count, group in groups.items()}
            matches = sum(map(len, groups.values()))
            rarity = math.log(1 + (len(among) - matches + 0.5) / (matches + 0.5))
            for count, positions in groups.items():
                weight = rarity * count
                for position in positions:
                    scores[position] = scores.get(position, 0.0) + weight / (count + among[position])
        return scores

    @cached_property
    def _all(self) -> Subset:
        return self.subset(range(len(self._lengths)))
