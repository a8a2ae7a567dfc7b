"""`Cache`: the attention keys and values of all blocks, for a decoder's unfinished sequences."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from nq.backend import KVCache
from nq.core.validation import as_indices, check_integer
from nq.models.architectures.hyperparameters import Hyperparameters
from nq.models.graph.block import Positions, create_kv_cache


class CacheOwner(Protocol):
    """What a `Cache` needs of its `Decoder`."""

    hyperparameters: Hyperparameters


class Cache:
    """A float16 KV cache for `decoder`, with one slot for each of `sequences`. It grows as needed.

    Pass it to `decoder(tokens, cache)` to continue its sequences. Concurrent calls are serialized.
    """

    def __init__(self, decoder: CacheOwner, sequences: int = 1) -> None:
        self._decoder, self._lock = decoder, threading.Lock()  # growing reallocates the buffers
        self._lengths = np.zeros(check_integer(sequences, "sequences", 1), np.int64)
        hyperparameters = decoder.hyperparameters
        self._block_caches = [
            create_kv_cache(hyperparameters, sequences) for _ in range(hyperparameters.block_count)
        ]

    @contextmanager
    def extend_slots(
        self, decoder: CacheOwner, slots: Any, sequence_count: int, token_count: int
    ) -> Iterator[tuple[Positions, list[KVCache]]]:
        """Lock the cache for a forward pass, and yield its positions and each block's cache.

        The lengths of `slots` grow by `token_count` only if the pass raises no exception.
        """
        if decoder is not self._decoder:
            raise ValueError("cache belongs to another decoder")
        slots = np.arange(sequence_count) if slots is None else np.asarray(slots)
        slots = as_indices(slots, len(self._lengths), "slot")
        if slots.shape != (sequence_count,) or len(set(slots.tolist())) < sequence_count:
            raise ValueError(
                f"slots must hold {sequence_count} distinct indices, one per sequence; "
                f"got {slots.tolist()}"
            )
        with self._lock:
            starts = self._lengths[slots]
            positions = Positions.from_slots(decoder.hyperparameters, slots, starts, token_count)
            yield positions, self._block_caches
            self._lengths[slots] += token_count
