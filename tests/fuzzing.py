"""Seeded corruption of bytes and of JSON-like values, for fuzzing parsers."""

import contextlib
import math
import tracemalloc

import numpy as np
import pytest

ESCAPE = "\x1b[2J\x9b\u202e"  # clear screen, control sequence introducer, right-to-left override
ABSENT = object()
JSON_EDGE_CASES = [
    ABSENT, None, True, 0, -1, 1, 3, 2**31, 2**64, 10**400, 0.5, -1e-320, 1e308, math.nan, math.inf,
    "", "7", ESCAPE, "\ud800", "a" * 100_000, [], [0], [[]], [ESCAPE], [2**40, 2**40], {},
    {ESCAPE: ESCAPE},
]  # fmt: skip
PATCHES = [b"\xff" * 8, b"\0" * 4, b"\0\0\0\x7f", b"\0\0\0\x10", b"\x1b", b"9", b"-", b"["]


def parametrize_case_count(default_count, slow_count):
    """Parametrize a test's `case_count`, with `slow_count` marked as slow."""
    return pytest.mark.parametrize(
        "case_count", [default_count, pytest.param(slow_count, marks=pytest.mark.slow)]
    )


def corrupt_bytes(contents, case_count):
    """Yield `case_count` copies of `contents`, each overwritten at one to three offsets."""
    rng = np.random.default_rng(0)
    for _ in range(case_count):
        corrupted = bytearray(contents)
        for offset in rng.integers(len(contents), size=rng.choice([1, 1, 2, 3])):
            patch = [*PATCHES, rng.bytes(1), rng.bytes(1)][rng.integers(len(PATCHES) + 2)]
            corrupted[offset : offset + len(patch)] = patch
        yield corrupted


def _iterate_paths(value, path=()):
    """Yield the key path of each nested value. Long containers yield their first and last only."""
    yield path
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        for key in keys if len(keys) < 50 else (keys[0], keys[-1]):
            yield from _iterate_paths(value[key], (*path, key))


def _replace_at_path(value, path, replacement):
    if not path:
        return replacement
    copy, inner = value.copy(), _replace_at_path(value[path[0]], path[1:], replacement)
    copy[path[0]] = inner
    if inner is ABSENT:
        del copy[path[0]]
    return copy


def corrupt_values(value, case_count, replacements=JSON_EDGE_CASES):
    """Yield up to `case_count` copies of `value`, each with one item replaced or removed."""
    changes = [
        (path, replacement)
        for path in _iterate_paths(value)
        if path
        for replacement in replacements
    ]
    for index in np.random.default_rng(0).permutation(len(changes))[:case_count]:
        yield _replace_at_path(value, *changes[index])


@contextlib.contextmanager
def expect_bounded_failure(error_type, max_bytes):
    """Allow only `error_type`, with a printable message, and allocations below `max_bytes`."""
    tracemalloc.start()
    message = ""
    try:
        yield
    except error_type as error:
        message = str(error)
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert message.isprintable(), ascii(message)
    assert peak_bytes < max_bytes, message
