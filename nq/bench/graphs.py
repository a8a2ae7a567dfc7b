"""Timing GPU kernels without launch overhead, by replaying a CUDA graph of many calls."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nq.core.devices import get_cuda_backend

if TYPE_CHECKING:
    from nq.cuda.device import Device

CALL_COUNT, REPLAY_COUNT = 24, 7
NON_BLOCKING = 1

Call = Callable[[int, int], object]
"""Enqueues the work of call number `index` on the stream with the given handle."""

_streams: list[int] = []


def get_first_gpu() -> Device:
    """Return cuda:0. Raise `ImportError` without the cuda extra, or `RuntimeError` with no GPU."""
    get_cuda_backend()
    from nq.cuda.device import get_device

    return get_device(0)


def measure_replay_time(call: Call) -> float:
    """Return the median device time of `call` in seconds, after an uncaptured warm-up."""
    gpu = get_first_gpu()
    if gpu.properties.identity is None:  # the simulator has no graphs
        start = time.perf_counter()
        call(0, gpu.driver.private_stream)
        return time.perf_counter() - start
    from nq.cuda import driver

    with gpu.driver:
        if not _streams:
            _streams.append(driver.query_value("cuStreamCreate", NON_BLOCKING))
        stream, graph = _streams[0], ctypes.c_void_p()
        gpu.driver.synchronize_context()
        for index in range(CALL_COUNT):
            call(index, stream)
        driver.call_function("cuStreamBeginCapture_v2", stream, driver.RELAXED_CAPTURE_MODE)
        try:
            for index in range(CALL_COUNT):
                call(index, stream)
        finally:
            driver.call_function("cuStreamEndCapture", stream, ctypes.byref(graph))
        executable = driver.query_value("cuGraphInstantiateWithFlags", graph, 0)
        events = [driver.query_value("cuEventCreate", 0) for _ in range(REPLAY_COUNT + 1)]
        for event in events:  # the first replay is not timed
            driver.call_function("cuGraphLaunch", executable, stream)
            driver.call_function("cuEventRecord", event, stream)
        gpu.driver.synchronize_stream(stream)
        milliseconds = [ctypes.c_float() for _ in range(REPLAY_COUNT)]
        for elapsed, start, stop in zip(milliseconds, events, events[1:], strict=False):
            driver.call_function("cuEventElapsedTime", ctypes.byref(elapsed), start, stop)
        for event in events:
            driver.call_function("cuEventDestroy_v2", event)
        driver.call_function("cuGraphExecDestroy", executable)
        driver.call_function("cuGraphDestroy", graph)
    return statistics.median(elapsed.value for elapsed in milliseconds) / 1e3 / CALL_COUNT
