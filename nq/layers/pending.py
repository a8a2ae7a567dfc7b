"""`quantize_layers`: background quantization, with proxies that block only when they are used."""

from __future__ import annotations

import copy
import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

from nq.arrays.quantization_errors import prefix_errors
from nq.core.argument_guards import Guard, guard_array
from nq.core.validation import check_integer
from nq.layers.jobs import Job, Work
from nq.layers.layer import Layer
from nq.layers.planning import choose_formats, match_imatrices
from nq.layers.scheduling import Scheduler

GuardCache = dict[int, tuple[Any, Guard | None]]


class Pending:
    """A future and proxy for a layer: calling it, or reading a layer attribute, waits for it."""

    def __init__(self, source: Any, job: Job, scheduler: Scheduler, keeps_source: bool) -> None:
        self.name, self.shape, self._job, self._scheduler = job.name, source.shape, job, scheduler
        self._source = source if isinstance(source, Pending) else None
        # The job's result, known in advance if the job returns its source unchanged.
        self._kept_layer = source if keeps_source and self._source is None else None

    def result(self, timeout: float | None = None) -> Any:
        """Move the job to the front of the queue, wait for it, and return the layer.

        Raises the job's error, `CancelledError`, or `TimeoutError` after `timeout` seconds.
        """
        if self._job.result is None or self._source:
            self._scheduler.prioritize_job(self._job)
            self._wait_for_job(timeout)
        if (result := self._job.result) is None:
            raise TimeoutError(f"{self.name!r} is not done after a timeout of {timeout} s")
        if result.error is not None:
            raise result.error
        return result.value

    def _wait_for_job(self, timeout: float | None) -> None:
        start_time, source = time.monotonic(), self._source
        if source and not self.done():  # the source's job may need the current thread to run it
            source._scheduler.prioritize_job(source._job)
            source._wait_for_job(timeout)
            self._scheduler.prioritize_job(self._job)
        remaining = None if timeout is None else max(0, timeout - (time.monotonic() - start_time))
        self._scheduler.wait_for_job(self._job, remaining)
        if self.done():
            self._source = None

    def done(self) -> bool:
        return self._job.result is not None

    def cancel(self) -> bool:
        """Cancel the job. Returns False if it has already started."""
        return self._scheduler.cancel_job(self._job)

    def cancelled(self) -> bool:
        return self._job.is_cancelled()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.result()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools probe for these, and must not block
            raise AttributeError(name)
        return getattr(self.result(), name)

    def __reduce__(self) -> Any:
        return copy.copy, (self.result(),)

    def __repr__(self) -> str:
        if (result := self._job.result) is None or self.cancelled():
            return f"Pending({self.name!r}, {'cancelled' if self.cancelled() else 'not done'})"
        return f"Pending({self.name!r}, {result.error or result.value!r})"


class PendingLayers(Mapping[str, Pending]):
    """A mapping from layer names to `Pending` layers.

    `fallbacks` maps each layer whose width is not a multiple of the requested block size to the
    name of the format used instead, or to None if the layer is left unchanged.
    """

    def __init__(self, pending: dict[str, Pending], fallbacks: dict[str, str | None]) -> None:
        self._pending, self.fallbacks = pending, fallbacks

    def __getitem__(self, name: str) -> Pending:
        return self._pending[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pending)

    def __len__(self) -> int:
        return len(self._pending)

    def __repr__(self) -> str:
        return f"PendingLayers({self.count_done()} of {len(self)} done)"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle waits for all the layers."""
        return _restore_pending_layers, (self.result(), self.fallbacks)

    def count_done(self) -> int:
        return sum(pending.done() for pending in self.values())

    def result(self) -> dict[str, Any]:
        """Wait for all the jobs, and return the layers by name."""
        # Wait for the last job first: waking after every job would take CPU time from the workers.
        if self._pending:
            next(reversed(self._pending.values()))._wait_for_job(None)
        return {name: pending.result() for name, pending in self.items()}

    def cancel(self) -> None:
        """Cancel all the jobs that have not started."""
        # In reverse, because cancelling an earlier job would let a later one start.
        for pending in reversed(self._pending.values()):
            pending.cancel()


def _restore_pending_layers(
    layers: dict[str, Layer], fallbacks: dict[str, str | None]
) -> PendingLayers:
    pending = quantize_layers(layers, None)
    pending.fallbacks = fallbacks
    pending.result()
    return pending


def _plan_work(layer: Any, format: Any, imatrix: Any, name: str, guards: GuardCache) -> Work:
    """`guards` caches `guard_array` by the weight's id, because layers may share a weight."""
    guard = None
    if isinstance(layer, Layer) and layer.format is None and format is not None:
        if (key := id(layer.weight)) not in guards:
            guards[key] = guard_array(layer.weight, "the layer's weight")
        weight, guard = guards[key]
        layer = layer._replace_weight(weight, None)

    def check_inputs() -> None:
        if guard:
            with prefix_errors(name):
                guard.check_unchanged(weight)

    is_ready = layer.done if isinstance(layer, Pending) else lambda: True
    return Work(is_ready, partial(_prepare_call, layer, format, imatrix, name), check_inputs)


def _prepare_call(layer: Any, *arguments: Any) -> Callable[[], Layer]:
    """A pending source is resolved here, since an executor that pickles it could deadlock."""
    return partial(
        _quantize_layer, layer.result() if isinstance(layer, Pending) else layer, *arguments
    )


def _quantize_layer(layer: Layer, format: Any, imatrix: Any, name: str) -> Layer:
    return layer if format is None else layer.quantize(format, imatrix, name=name)


def quantize_layers(
    layers: Mapping[str, Any],
    format: Any,
    executor: Executor | None = None,
    *,
    imatrix: Mapping[str, Any] | None = None,
    max_bytes: int = 1 << 30,
    strict: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> PendingLayers:
    """Start quantizing `layers` in the background, and return a mapping of `Pending` layers.

    `format` is a format or a function of a layer's name; None leaves a layer unchanged. Jobs run
    on `executor`, or else on one background thread. `imatrix` maps layer names to entries.
    `max_bytes` limits the float32 size of the layers in flight. `strict` turns the warnings for
    fallbacks and missing entries into errors. `progress(name, done, total)` is called after each
    job.

    A dense weight that is modified before its job ends is an error, unless it is small enough to
    have been copied.
    """
    max_bytes = check_integer(max_bytes, "max_bytes", 1)
    if not isinstance(layers, Mapping) or not (executor is None or hasattr(executor, "submit")):
        raise TypeError("layers must map names to layers, and executor must be an Executor")
    for name, layer in layers.items():
        if not isinstance(layer, Layer | Pending):
            raise TypeError(
                f"{name!r} must be a Linear or an Embedding, not {type(layer).__name__}"
            )
    shapes = {name: layer.shape for name, layer in layers.items()}
    formats, fallbacks, fallback_warnings = choose_formats(shapes, format)
    entries, imatrix_warnings = match_imatrices(shapes, formats, imatrix)
    messages = fallback_warnings + imatrix_warnings
    for message in messages:
        if strict:
            raise ValueError("; ".join(messages))
        warnings.warn(message, stacklevel=2)

    # A weight that an earlier call left dense needs its guard now, not when that job ends.
    sources = {name: getattr(layer, "_kept_layer", None) or layer for name, layer in layers.items()}
    guards: GuardCache = {}
    jobs = []
    for name, layer in sources.items():
        work = _plan_work(layer, formats[name], entries.get(name), name, guards)
        jobs.append(Job(name, 4 * math.prod(layer.shape), work))
    finished_counter, job_count = itertools.count(1), len(jobs)

    def report_progress(job: Job) -> None:
        try:
            if progress:
                progress(job.name, next(finished_counter), job_count)
        except Exception:  # a failing callback must not stop the jobs
            logging.getLogger("nq").exception("the progress callback failed")

    scheduler = Scheduler(jobs, executor, max_bytes, report_progress)
    pending = {
        job.name: Pending(sources[job.name], job, scheduler, formats[job.name] is None)
        for job in jobs
    }
    return PendingLayers(pending, fallbacks)
