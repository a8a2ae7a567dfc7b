"""`Scheduler`: runs jobs, awaited ones first, with a limit on the bytes in flight."""

from __future__ import annotations

import atexit
import contextlib
import math
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from typing import Any

from nq.layers.jobs import Job, JobResult

POLL_INTERVAL_SECONDS = 0.05


class Scheduler:
    """A dispatcher thread submits jobs to the executor, or runs them if there is none.

    Only that thread changes the queue; others send it events. If it is not running, at exit or in
    a forked child, a waiting thread runs its job inline. A job larger than `max_bytes` runs alone.
    `on_finish` is called once for each job.
    """

    def __init__(
        self,
        jobs: list[Job],
        executor: Executor | None,
        max_bytes: int,
        on_finish: Callable[[Job], None],
    ) -> None:
        self._executor, self._max_bytes, self._on_finish = executor, max_bytes, on_finish
        self._queued_jobs = OrderedDict.fromkeys(jobs)
        self._jobs_in_flight: dict[Job, None] = {}
        self._bytes_in_flight = 0
        self._events: queue.SimpleQueue[Job] = queue.SimpleQueue()  # finished or prioritized jobs
        self._is_stopping = self._is_executor_cancelled = False
        self._dispatcher = threading.Thread(
            target=self._dispatch_jobs, name="nq-layers", daemon=True
        )
        atexit.register(self._stop_dispatcher)
        self._dispatcher.start()

    def cancel_job(self, job: Job) -> bool:
        if job.claim("cancel") or self._reclaim_job(job):
            self._finish_job(job, JobResult(error=CancelledError()))
        return job.is_cancelled()

    def prioritize_job(self, job: Job) -> None:
        if not job.is_claimed() and self._dispatcher.is_alive():
            self._events.put(job)

    def wait_for_job(self, job: Job, timeout: float | None) -> None:
        thread = threading.current_thread()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while job.result is None and (remaining := deadline - time.monotonic()) > 0:
            # If the job can only run on the current thread, waiting would deadlock, so run it.
            must_run_inline = thread is self._dispatcher or not self._dispatcher.is_alive()
            if must_run_inline and self._run_job_inline(job):
                continue
            if thread in getattr(self._executor, "_threads", ()) and self._run_reclaimed_job(job):
                continue
            # Poll, because a pool adds a new worker to `_threads` only after starting it.
            job.wait(min(remaining, POLL_INTERVAL_SECONDS))

    def _stop_dispatcher(self) -> None:
        """At exit: compiled code must not be running while the interpreter is torn down."""
        self._is_stopping = True
        self._dispatcher.join()

    def _dispatch_jobs(self) -> None:
        while self._queued_jobs and not self._is_stopping:
            if self._events.empty() and (job := self._pop_next_job()):
                self._start_job(job)
            else:
                with contextlib.suppress(queue.Empty):
                    self._handle_event(self._events.get(timeout=POLL_INTERVAL_SECONDS))
        atexit.unregister(self._stop_dispatcher)
        while not self._events.empty():  # unhandled events would keep finished layers alive
            self._handle_event(self._events.get())

    def _handle_event(self, job: Job) -> None:
        if job.result is None:
            if job in self._queued_jobs:
                self._queued_jobs.move_to_end(job, last=False)
        elif job in self._jobs_in_flight:
            del self._jobs_in_flight[job]
            self._bytes_in_flight -= job.size
        else:
            self._queued_jobs.pop(job, None)

    def _pop_next_job(self) -> Job | None:
        """Move the first ready job in flight and return it, unless it would exceed `max_bytes`."""
        ready_jobs = (job for job in self._queued_jobs if (work := job.work) and work.is_ready())
        if (job := next(ready_jobs, None)) is None:
            return None
        if self._jobs_in_flight and self._bytes_in_flight + job.size > self._max_bytes:
            return None
        self._jobs_in_flight[job] = self._queued_jobs.pop(job)
        self._bytes_in_flight += job.size
        return job

    def _start_job(self, job: Job) -> None:
        if self._executor is None:
            self._run_job_inline(job)
        elif job.claim("executor") and (work := job.work):
            try:
                future = self._executor.submit(call := work.prepare())
            except Exception:  # the executor has shut down, or the source's job has failed
                if self._is_executor_cancelled:
                    self._finish_job(job, JobResult(error=CancelledError()))
                else:
                    self._run_job(job, lambda: work.prepare()())
                return
            job.submission.append((future, call))
            future.add_done_callback(partial(self._on_future_done, job))

    def _on_future_done(self, job: Job, future: Future[Any]) -> None:
        if future.cancelled():
            if not job.submission:  # cancelled by `_reclaim_job`
                return
            self._is_executor_cancelled = True  # so jobs that it then rejects are cancelled too
        self._run_job(job, future.result)

    def _reclaim_job(self, job: Job) -> Callable[[], Any] | None:
        """Remove `job` from the executor's queue and return its call; None if it has started."""
        try:
            future, call = job.submission.pop()
        except IndexError:
            return None
        return call if future.cancel() else None

    def _run_reclaimed_job(self, requested_job: Job) -> bool:
        """Run `requested_job` or, if it is not in flight yet, a job ahead of it. False if none."""
        is_in_flight = requested_job in self._jobs_in_flight
        for job in [requested_job] if is_in_flight else list(self._jobs_in_flight):
            if call := self._reclaim_job(job):
                self._run_job(job, call)
                return True
        return False

    def _run_job_inline(self, job: Job) -> bool:
        """Run `job` on the current thread. False if another thread or the executor claimed it."""
        if not (job.claim(threading.get_ident()) and (work := job.work)):
            return False
        self._run_job(job, lambda: work.prepare()())
        return True

    def _run_job(self, job: Job, call: Callable[[], Any]) -> None:
        if (work := job.work) is None:
            return
        try:
            try:
                result = JobResult(call())
            except CancelledError:
                raise
            except Exception:
                work.check_inputs()  # a modified input may be the cause
                raise
            work.check_inputs()
        except BaseException as error:
            is_main_thread = threading.current_thread() is threading.main_thread()
            if not isinstance(error, Exception) and is_main_thread:
                job.release_claim()  # Ctrl-C interrupts the wait, and is not the job's result
                raise
            result = JobResult(error=error)
        self._finish_job(job, result)

    def _finish_job(self, job: Job, result: JobResult) -> None:
        if job.finish(result):
            if self._dispatcher.is_alive():
                self._events.put(job)
            else:
                self._jobs_in_flight.pop(job, None)
            self._on_finish(job)
