"""The properties of a GPU that determine its kernels and tilings."""

from __future__ import annotations

from typing import NamedTuple


class Properties(NamedTuple):
    identity: str | None  # the model and the driver's version; None for the simulator
    capability: tuple[int, int]
    multiprocessor_count: int
    shared_bytes: int  # the maximum for one thread block
