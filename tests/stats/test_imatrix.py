"""`Imatrix`: sums, counts, experts, merging and argument validation."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nq
from tests.support import DTYPES, generate_normal, measure_peak_memory


def sum_squares(x):
    return np.square(x.astype(np.float64)).reshape(-1, x.shape[-1]).sum(0)


@pytest.mark.every_isa
@given(
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 9), max_size=3),
    st.integers(1, 70),
    st.sampled_from([1, 2, -1]),
)
def test_sums_agree_with_float64_and_rows_are_counted(dtype, leading_shape, column_count, step):
    x = generate_normal(*leading_shape, column_count * abs(step)).astype(dtype)[..., ::step]
    stats = nq.Imatrix(column_count).update(x)
    np.testing.assert_allclose(stats.sums, sum_squares(x), rtol=1e-13)
    assert (stats.rows, stats.calls) == (np.prod(leading_shape), 1)
    np.testing.assert_array_equal(
        stats.values(), (stats.sums / max(stats.rows, 1)).astype(np.float32)
    )


@pytest.mark.parametrize("shape", [(70, 4100), (9001, 200)])
def test_sums_do_not_depend_on_thread_count(shape, set_threads):
    x, results = generate_normal(*shape), []
    for thread_count in (1, 3):
        set_threads(thread_count)
        results.append(nq.Imatrix(shape[1]).update(x).sums)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], sum_squares(x), rtol=1e-13)


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_pattern_is_read_exactly(dtype):
    x = np.arange(65536, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        x = x[np.abs(x.astype(np.float32)) < 1e19]
    np.testing.assert_array_equal(nq.Imatrix(len(x)).update(x).sums, sum_squares(x))


@pytest.mark.parametrize("x_shape", [(6, 40), (6, 1, 40), (6, 2, 40)])
def test_experts_have_their_own_sums_and_counts(x_shape):
    x = generate_normal(*x_shape)
    indices = np.array([[0, 2], [3, 0], [2, 0], [0, 0], [3, 2], [0, 3]])
    stats = nq.Imatrix(40, experts=4).update(x, indices)
    slot_inputs = np.broadcast_to(x.reshape(6, -1, 40), (6, 2, 40))
    np.testing.assert_allclose(
        stats.sums, [sum_squares(slot_inputs[indices == e]) for e in range(4)], rtol=1e-13
    )
    assert stats.rows.tolist() == [6, 0, 3, 3]
    assert not stats.values()[1].any()
    assert "3 of 4 experts seen" in repr(stats)


def test_merge_adds_sums_and_counts_per_expert():
    a = nq.Imatrix(8, experts=3).update(generate_normal(4, 8), [[0], [0], [2], [0]])
    b = nq.Imatrix(8, experts=3).update(generate_normal(2, 8, seed=1), [[1], [2]])
    expected = a.sums + b.sums
    assert a.merge(b) is a
    np.testing.assert_array_equal(a.sums, expected)
    assert (a.rows.tolist(), a.calls, b.calls) == ([3, 1, 2], 2, 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(a)).merge(a).sums, 2 * expected)
    a.reset()
    assert (a.sums.max(), a.rows.max(), a.calls) == (0, 0, 0)


def test_updates_from_many_threads_are_all_counted():
    stats, x = nq.Imatrix(512), np.full((100, 512), 3, np.float32)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(stats.update, [x] * 400))
    assert (stats.rows, stats.calls) == (40_000, 400)
    assert (stats.sums == 360_000).all()


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "not finite"), (np.inf, "not finite"), (1e20, "too large")]
)
def test_invalid_batch_is_rejected_without_changing_sums(value, cause):
    x = generate_normal(8, 256)
    stats = nq.Imatrix(256, name="blk.3.ffn_up").update(x)
    expected_sums, x[5, 9] = stats.sums, value
    with pytest.raises(
        ValueError, match=rf"blk\.3\.ffn_up: activation .* row 5, column 9 is {cause}"
    ):
        stats.update(x)
    np.testing.assert_array_equal(stats.sums, expected_sums)
    assert (stats.rows, stats.calls) == (8, 1)


def test_strided_batch_is_converted_in_chunks():
    x, stats = np.zeros((4096, 8192), np.float16)[:, ::2], nq.Imatrix(4096)
    assert measure_peak_memory(lambda: stats.update(x)) < 5 << 20


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nq.Imatrix(0), ValueError, "columns must be at least 1"),
        (lambda: nq.Imatrix(8.0), TypeError, "columns must be an integer"),
        (lambda: nq.Imatrix(8).update(generate_normal(8, 4)), ValueError, "do not have 8 columns"),
        (lambda: nq.Imatrix(8).update(generate_normal(1, 8), [[0]]), ValueError, "has no experts"),
        (
            lambda: nq.Imatrix(8, 2).update(generate_normal(1, 8)),
            ValueError,
            "needs expert indices",
        ),
        (
            lambda: nq.Imatrix(8, 2).update(generate_normal(1, 8), [[2]]),
            ValueError,
            "index 2 is out of range",
        ),
        (
            lambda: nq.Imatrix(8, 2).update(generate_normal(1, 8), [[-1]]),
            ValueError,
            "index -1 is out of range",
        ),
        (
            lambda: nq.Imatrix(8, 2).update(generate_normal(1, 8), [[0.0]]),
            TypeError,
            "must be integers",
        ),
        (
            lambda: nq.Imatrix(8, 2).update(generate_normal(3, 8), [[0], [1]]),
            ValueError,
            "do not match",
        ),
        (lambda: nq.Imatrix(8).merge(nq.Imatrix(8, 1)), ValueError, "shapes differ"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, error, message):
    with pytest.raises(error, match=message):
        call()
