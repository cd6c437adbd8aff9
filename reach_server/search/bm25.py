"""Okapi BM25, with Lucene's weight for a rare term. In plain Python, so that it needs no numpy."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from reach_server.search.terms import query_terms, terms

_K1, _B = 1.2, 0.75


class Subset(NamedTuple):
    size: int
    penalties: list[float]
    """For each document, how much its length counts against it. Zero if it is not in the subset."""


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
        by_length = {length: _K1 * (1 - _B) + per_term * length for length in set(self._lengths)}
        penalties = [0.0] * len(self._lengths)
        for position in positions:
            penalties[position] = by_length[self._lengths[position]]
        return Subset(len(positions), penalties)

    def scores(self, query: str, among: Subset | None = None) -> dict[int, float]:
        """By position, for the documents that match. Those outside `among` have no bearing on any score."""
        size, penalties = among or self._all
        totals = [0.0] * len(penalties)
        for term in query_terms(query):
            groups = self._postings.get(term, {})
            if size < len(penalties):
                groups = {count: list(filter(penalties.__getitem__, had)) for count, had in groups.items()}
            matches = sum(map(len, groups.values()))
            rarity = math.log(1 + (size - matches + 0.5) / (matches + 0.5))
            for count, positions in groups.items():
                weight, times = rarity * count, float(count)
                for position in positions:
                    totals[position] += weight / (times + penalties[position])
        return dict(compress(enumerate(totals), totals))

    @cached_property
    def _all(self) -> Subset:
        return self.subset(range(len(self._lengths)))
