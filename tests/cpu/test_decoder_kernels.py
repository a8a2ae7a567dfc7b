"""The RMS norm, SiLU gate and attention kernels, against float64 references."""

import numpy as np
import pytest

from nq.cpu.attention import KVCache
from nq.cpu.rowwise import apply_rms_norm, apply_silu_gate
from tests.guard_pages import copy_with_guard_pages
from tests.support import assert_same_bits, generate_normal

pytestmark = pytest.mark.every_isa


@pytest.mark.parametrize(("row_count", "width"), [(1, 1), (3, 7), (5, 64), (40, 577), (2, 9000)])
def test_rms_norm_matches_reference(row_count, width):
    x, weight = generate_normal(row_count, width), generate_normal(width, seed=1, scale=1)
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, 1, keepdims=True) + 1e-5) * weight
    actual = apply_rms_norm(copy_with_guard_pages(x), copy_with_guard_pages(weight), 1e-5)
    np.testing.assert_allclose(actual, expected, 2e-6)


def test_rms_norm_overflow_returns_nan():
    x = np.array([[0, 0], [1e30, 1]], np.float32)
    np.testing.assert_array_equal(apply_rms_norm(x, x[1], 1e-5), [[0, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("count", [1, 19, 20001])
def test_silu_gate_matches_reference(count):
    gates, values = np.linspace(-120, 120, count, dtype=np.float32), generate_normal(count, scale=1)
    expected = gates / (1 + np.exp(-gates.astype(float))) * values
    actual = apply_silu_gate(copy_with_guard_pages(gates), copy_with_guard_pages(values))
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-34)


def test_silu_gate_propagates_nan_and_accepts_extreme_values():
    gates = np.array([np.nan, 1e30, -1e9, 0], np.float32)
    actual = apply_silu_gate(gates, np.ones_like(gates))
    np.testing.assert_allclose(actual, [np.nan, 1e30, 0, 0], 1e-6, 1e-28)


def compute_rope_angles(start, token_count, head_size):
    frequencies = 100 ** -np.linspace(0, 1, head_size // 2)
    return np.arange(start, start + token_count)[:, None] * frequencies


def compute_reference_attention(q, k, v, head_size, rope_interleaved):
    """Return the causal attention of one sequence, with keys and values rounded to float16."""
    token_count = len(q)
    q, k, v = (
        x.astype(float).reshape(token_count, -1, head_size).swapaxes(0, 1) for x in (q, k, v)
    )
    a, b = (np.s_[..., ::2], np.s_[..., 1::2])
    if not rope_interleaved:
        a, b = np.s_[..., : head_size // 2], np.s_[..., head_size // 2 :]
    for x in (q, k):
        rotated = (x[a] + 1j * x[b]) * np.exp(1j * compute_rope_angles(0, token_count, head_size))
        x[a], x[b] = rotated.real, rotated.imag
    k, v = (x.astype(np.float16).repeat(len(q) // len(x), 0) for x in (k, v))
    scores = np.where(np.tri(token_count), q @ k.mT / head_size**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(token_count, -1)


def extend_cache(cache, head_size, qkv, cache_positions, token_count):
    """Return the attention of `token_count` tokens from each (slot, start) in `cache_positions`."""
    inputs = [
        np.array([x[slot, start : start + token_count] for slot, start in cache_positions])
        for x in qkv
    ]
    starts = [start for _, start in cache_positions]
    angles = np.array([compute_rope_angles(start, token_count, head_size) for start in starts])
    rope_cos_sin = np.stack([np.cos(angles), np.sin(angles)], 2).astype(np.float32)
    cache.reserve_positions(max(starts) + token_count)
    cache._pages = copy_with_guard_pages(cache._pages)
    arguments = *inputs, np.array(cache_positions, np.int64), rope_cos_sin
    return cache.compute_attention(*map(copy_with_guard_pages, arguments))


@pytest.mark.parametrize(
    ("head_count", "kv_head_count", "head_size", "rope_interleaved", "scale"),
    [(6, 2, 10, True, 1), (2, 2, 10, True, 30), (5, 1, 80, False, 1)],
)
def test_incremental_attention_matches_reference(
    head_count, kv_head_count, head_size, rope_interleaved, scale
):
    q = generate_normal(2, 150, head_count * head_size, scale=scale)
    qkv = q, *generate_normal(2, 2, 150, kv_head_count * head_size, seed=1, scale=1)
    expected = [
        compute_reference_attention(*(x[slot] for x in qkv), head_size, rope_interleaved)
        for slot in (0, 1)
    ]
    cache = KVCache(2, kv_head_count, head_size, rope_interleaved)
    steps = [
        ([(1, 0)], 63),
        ([(0, 0), (1, 63)], 1),
        ([(1, 64), (0, 1)], 1),
        ([(0, 2), (1, 65)], 63),
        ([(0, 65)], 85),
    ]
    for cache_positions, token_count in steps:
        outputs = extend_cache(cache, head_size, qkv, cache_positions, token_count)
        for (slot, start), actual in zip(cache_positions, outputs, strict=True):
            expected_rows = expected[slot][start : start + token_count]
            np.testing.assert_allclose(actual, expected_rows, atol=2e-4 * scale)


def test_attention_is_independent_of_thread_count(set_threads):
    qkv, results = generate_normal(3, 1, 100, 20, scale=1), []
    for thread_count in (1, 3):
        set_threads(thread_count)
        results.append(extend_cache(KVCache(1, 2, 10, True), 10, qkv, [(0, 0)], 100))
    assert_same_bits(*results)
