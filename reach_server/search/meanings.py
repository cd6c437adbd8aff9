"""The vectors of every entry, and how near a query is to each."""

import logging
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from reach_server.search.embedder import Embedder, Vectors
from reach_server.search.threads import in_thread

log = logging.getLogger(__name__)

# Few texts at a time, so that a gateway that is stopping has little to wait for.
_STEP = 16
# What the best match of words adds to a cosine: enough to decide between near meanings.
_WORD_WEIGHT = 0.1


class Meanings:
    def __init__(self, embedder: Embedder, vectors: Vectors, counts: Iterable[int]) -> None:
        self._embedder = embedder
        self._vectors = vectors
        self._starts = np.array([0, *accumulate(counts)][:-1])

    @classmethod
    async def of(cls, embedder: Embedder, entries: Sequence[Sequence[str]]) -> "Meanings":
        """Each entry has one text or more, and is as near to a query as the nearest of them."""
        texts = [text for entry in entries for text in entry]

        def embed_from(start: int) -> Vectors:
            return np.stack([embedder.embed(text) for text in texts[start : start + _STEP]])

        steps = [await in_thread(embed_from, start) for start in range(0, len(texts), _STEP)]
        log.info("search has embedded %d texts", len(texts))
        return cls(embedder, await in_thread(np.concatenate, steps), map(len, entries))

    def blend(self, query: str, by_words: dict[int, float], among: Sequence[int]) -> dict[int, float]:
        # Not `@`, whose BLAS threads would spin on every core.
        cosines = np.einsum("ij,j->i", self._vectors, self._embedder.embed(query))
        scores = np.maximum.reduceat(cosines, self._starts)
        if by_words:
            bonus = np.fromiter(by_words.values(), np.float32)
            scores[np.fromiter(by_words, np.intp)] += _WORD_WEIGHT * bonus / bonus.max()
        listed = scores.tolist()
        return {position: listed[position] for position in among}
