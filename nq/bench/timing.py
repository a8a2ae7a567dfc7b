"""Interleaved timing of several implementations, so that system noise affects them equally."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

ROUND_COUNT = 5
SAMPLE_SECONDS = 0.04
COOLDOWN_SECONDS = 0.02  # a library's idle threads spin briefly, which would slow the next sample


@dataclass
class Result:
    """The measurements of one benchmark case. `seconds` and `errors` are by implementation."""

    unit: str
    work: float  # per call, so that `work / seconds` is in `unit`
    seconds: dict[str, float]  # nq first, then the baselines
    errors: dict[str, float] = field(default_factory=dict)


Cases = dict[str, Callable[[], Result]]  # by the label of the case's table row


def time_interleaved(**implementations: Sequence[Callable[[], object]]) -> dict[str, float]:
    """Return each implementation's median seconds per call, from samples taken round-robin.

    An implementation is a list of variants: the fastest is reported, and an empty list is omitted.
    Each variant is first called once untimed, because that call may compile or build tables.
    """
    samples: dict[Callable[[], object], list[float]] = {
        variant: [] for variants in implementations.values() for variant in variants
    }
    for variant in samples:
        variant()
    for _ in range(ROUND_COUNT):
        for variant, times in samples.items():
            if sum(times) < 2:  # a slow variant needs few samples, since its relative noise is low
                time.sleep(COOLDOWN_SECONDS)
                times.append(_measure_median_time(variant))
    return {
        name: min(statistics.median(samples[variant]) for variant in variants)
        for name, variants in implementations.items()
        if variants
    }


def _measure_median_time(call: Callable[[], object]) -> float:
    """Repeat `call` for `SAMPLE_SECONDS`, and at least three times unless that exceeds 0.3 s."""
    timestamps, elapsed = [time.perf_counter()], 0.0
    while elapsed < SAMPLE_SECONDS or (len(timestamps) < 4 and elapsed < 0.3):
        call()
        timestamps.append(time.perf_counter())
        elapsed = timestamps[-1] - timestamps[0]
    return statistics.median(end - start for start, end in itertools.pairwise(timestamps))
