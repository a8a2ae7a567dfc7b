"""The graph behind lazy values: nodes that are evaluated once, on the first `result()` call."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

_process_token = object()  # replaced in a forked child; cheaper than os.getpid()


def _replace_process_token() -> None:
    global _process_token
    _process_token = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_process_token)


class SourceGuard(Protocol):
    """Detects writes to the user's array; `nq.core.argument_guards` implements it."""

    def is_view(self, value: Any) -> bool: ...

    def check_unchanged(self, view: Any) -> None: ...


class Thunk(NamedTuple):
    """A deferred call of `evaluate`, whose arguments are the results of `inputs`."""

    evaluate: Callable[..., Any]
    inputs: tuple[Any, ...] = ()  # instances of `LazyNode`

    def is_call_of(self, function: Callable[..., Any]) -> bool:
        """Whether `evaluate` is a `functools.partial` of `function`."""
        return getattr(self.evaluate, "func", None) is function


class LazyNode:
    """A thunk and its cached value or error. Safe across threads, signal handlers and forks."""

    def __init__(self, thunk: Thunk) -> None:
        self.thunk: Thunk | None = thunk  # None after evaluation, which frees the inputs
        self._value_and_error: tuple[Any, Exception | None] = None, None
        self._guard: SourceGuard | None = None  # set if the value views the user's array
        # One lock per process, because a forked child may inherit a lock that is held by a thread
        # of its parent. The locks are reentrant for signal handlers.
        self._locks = {_process_token: threading.RLock()}

    def result(self) -> Any:
        """Compute the value once. Every call, from any thread, gets the same value or error."""
        stack = [self]
        while stack:  # iterative, because a long chain would exceed the recursion limit
            if pending_input := stack[-1]._try_evaluate():
                stack.append(pending_input)
            else:
                stack.pop()
        if self._guard:
            self._guard.check_unchanged(self._get_value())
        return self._get_value()

    def set_source(self, value: Any, guard: SourceGuard | None) -> None:
        """Make this new node a source of the graph, whose result is `value`."""
        self.thunk, self._value_and_error, self._guard = None, (value, None), guard

    def select_thunk(self) -> Thunk | None:
        """Return the thunk to evaluate. A subclass may fuse it with an input that is pending."""
        return self.thunk

    def _get_value(self) -> Any:
        value, error = self._value_and_error
        if error is not None:
            raise error
        return value

    def _try_evaluate(self) -> LazyNode | None:
        """Return an input that is still pending; if there is none, evaluate this node."""
        if self.thunk is None:
            return None
        locks = self._locks
        with locks.get(_process_token) or locks.setdefault(_process_token, threading.RLock()):
            if (thunk := self.select_thunk()) is None:
                return None
            if pending_inputs := [node for node in thunk.inputs if node.thunk]:
                return pending_inputs[0]
            try:
                value_and_error: tuple[Any, Exception | None] = self._evaluate_thunk(thunk), None
            except Exception as error:
                value_and_error = None, error
            if self.thunk is not None:  # a signal handler may have evaluated this node meanwhile
                self._value_and_error, self.thunk = value_and_error, None
            return None

    def _evaluate_thunk(self, thunk: Thunk) -> Any:
        """Guards are checked after the inputs are read, to detect a write during evaluation."""
        value = None
        try:
            value = thunk.evaluate(*[node._get_value() for node in thunk.inputs])
        finally:  # a write to an input may also be the cause of an error
            for node in thunk.inputs:
                if node._guard and node._guard.is_view(value):
                    self._guard = node._guard  # a view reads nothing, so its consumer checks
                elif node._guard:
                    node._guard.check_unchanged(node._get_value())
        return value


def copy_pending_nodes(roots: Sequence[LazyNode]) -> list[Any]:
    """Copy `roots` and the inputs of every pending node among them. Shared inputs stay shared.

    Evaluating the copies caches nothing in the originals, and each intermediate is freed as soon
    as the copies that depend on it have been evaluated.
    """
    copies: dict[LazyNode, LazyNode] = {}
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in copies:
            duplicate = copies[node] = copy.copy(node)
            duplicate._locks = {}
            stack += duplicate.thunk.inputs if duplicate.thunk else ()
    for duplicate in copies.values():
        if thunk := duplicate.thunk:
            duplicate.thunk = Thunk(thunk.evaluate, tuple(copies[node] for node in thunk.inputs))
    return [copies[root] for root in roots]
