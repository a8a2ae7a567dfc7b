"""`Imatrix` and `Covariance` with masks, files, signal handlers and forks."""

import copy
import pickle
import signal
import threading

import numpy as np
import pytest

import nq
from tests.forking import requires_fork, run_in_forked_child
from tests.support import generate_normal

parametrize_statistics_class = pytest.mark.parametrize(
    "statistics_class", [nq.Imatrix, nq.Covariance]
)


def mask_rows(x, is_masked):
    """The masked elements hold NaN, so that any use of them is an error."""
    return np.ma.masked_invalid(np.where(np.asarray(is_masked)[..., None], np.nan, x))


def assert_same_statistics(actual, expected):
    np.testing.assert_allclose(actual.sums, expected.sums, rtol=1e-5, atol=1e-9, strict=True)
    np.testing.assert_array_equal(actual.rows, expected.rows, strict=True)


@parametrize_statistics_class
@pytest.mark.parametrize(
    "is_masked", [[[0, 1, 1], [0, 0, 1]], [[1] * 3] * 2, [[0] * 3] * 2, True], ids=str
)
def test_masked_rows_are_excluded(statistics_class, is_masked):
    is_masked = np.array(is_masked, bool)
    x = generate_normal(*is_masked.shape, 8)
    actual = statistics_class(8).update(mask_rows(x, is_masked))
    assert_same_statistics(actual, statistics_class(8).update(x[~is_masked]))


@parametrize_statistics_class
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 2)])
@pytest.mark.parametrize("masks_indices", [False, True])
def test_masked_rows_and_indices_are_excluded_per_expert(statistics_class, shape, masks_indices):
    x, is_masked = generate_normal(*shape, 8), np.arange(np.prod(shape)).reshape(shape) % 3 == 1
    indices = np.array([[0, 2], [1, 0], [2, -1 if masks_indices else 1], [0, 1]])
    expected = statistics_class(8, 3)
    for (token, slot), expert in np.ndenumerate(indices):
        index = (token, slot % shape[-1])[: len(shape)]
        if expert >= 0 and not is_masked[index]:
            expected.update(x[index], [expert])
    actual = statistics_class(8, 3).update(mask_rows(x, is_masked), np.ma.masked_less(indices, 0))
    assert_same_statistics(actual, expected)


def test_partly_masked_row_is_rejected():
    x, stats = np.ma.array(generate_normal(3, 8)), nq.Imatrix(8)
    x[2, 5] = np.ma.masked
    with pytest.raises(ValueError, match="row 2 of the activations is partly masked"):
        stats.update(x)
    assert stats.rows == 0


@pytest.mark.parametrize("experts", [None, 1, 2])
def test_entry_loaded_from_gguf_merges_with_original(experts, tmp_path):
    saved = nq.Imatrix(8, experts).update(generate_normal(5, 8), experts and np.zeros((5, 1), int))
    nq.save_imatrix(tmp_path / "a.gguf", {"weight": saved})
    loaded = nq.load_imatrix(tmp_path / "a.gguf")["weight"]
    assert loaded.experts == experts
    assert_same_statistics(loaded.merge(saved), saved.merge(saved))


@pytest.mark.parametrize("suffix", [".dat", ".cimatrix"])
def test_entry_without_row_count_is_never_weighted(suffix, tmp_path):
    saved = nq.Imatrix(8).update(generate_normal(5, 8))
    nq.save_imatrix(tmp_path / f"a{suffix}", {"weight": saved})
    loaded = nq.load_imatrix(tmp_path / f"a{suffix}")["weight"]
    nq.save_imatrix(tmp_path / "b.gguf", {"weight": loaded, "exact": saved})
    converted = nq.load_imatrix(tmp_path / "b.gguf")
    assert converted["exact"].has_exact_counts
    for stats in loaded, converted["weight"], pickle.loads(pickle.dumps(loaded)):
        for method, argument in (stats.merge, saved), (saved.merge, stats), (stats.update, [0.0]):
            with pytest.raises(ValueError, match="weight: the row count is unknown"):
                method(argument)
        assert_same_statistics(nq.Imatrix.from_sums(stats.values() * 5, 5), saved)
    loaded.reset()
    assert loaded.merge(saved).rows == 5


@pytest.mark.parametrize("suffix", [".gguf", ".dat", ".cimatrix"])
def test_save_writes_one_snapshot(suffix, tmp_path):
    class UpdatedAfterEachRead(nq.Imatrix):
        def _take_snapshot(self):
            snapshot = super()._take_snapshot()
            if self is stats:
                self.update(np.ones((600, 8)))
            return snapshot

    stats = UpdatedAfterEachRead(8).update(np.ones((600, 8)))
    nq.save_imatrix(tmp_path / f"a{suffix}", {"weight": stats})
    np.testing.assert_array_equal(nq.load_imatrix(tmp_path / f"a{suffix}")["weight"].values(), 1)


@pytest.mark.skipif(not hasattr(signal, "SIGVTALRM"), reason="needs setitimer")
def test_signal_handler_reads_and_updates_during_update():
    ones = np.ones((1, 1 << 15), np.float32)
    stats, snapshots, update_count = nq.Imatrix(ones.size).update(ones), [], 1

    def handle_signal(*_):
        snapshot = copy.copy(stats.update(ones))
        snapshots.append((snapshot.sums[-1], snapshot.rows))

    previous_handler = signal.signal(signal.SIGVTALRM, handle_signal)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
    try:
        while len(snapshots) < 50:
            stats.update(ones)
            update_count += 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
    assert all(total == row_count for total, row_count in snapshots)
    assert stats.sums[0] == stats.rows == update_count + len(snapshots)


@requires_fork
def test_forked_child_reads_consistent_statistics():
    ones, stop_event = np.ones((1, 1 << 18), np.float32), threading.Event()
    stats = nq.Imatrix(ones.size, experts=2).update(ones, [[0]])

    def update_until_stopped():
        while not stop_event.is_set():
            stats.update(ones, [[0]])

    (thread := threading.Thread(target=update_until_stopped)).start()
    try:
        for _ in range(10):
            assert run_in_forked_child(lambda: (stats.values()[0] == 1).all()) == 0
    finally:
        stop_event.set()
        thread.join()


def test_masked_elements_are_rejected_outside_update(tmp_path):
    layer = nq.Linear(generate_normal(2, 32))
    masked = mask_rows(generate_normal(2, 32), [False, True])
    with layer.track() as stats:
        for call in (
            lambda: layer(masked),
            lambda: layer.add_delta(masked),
            lambda: layer.quantize("q8_0", imatrix=masked[1]),
            lambda: nq.Linear(masked),
            lambda: nq.quantize(masked, "q8_0"),
            lambda: nq.lazy(masked),
            lambda: nq.Imatrix.from_sums(masked, [1, 1]),
            lambda: nq.save(tmp_path / "a.gguf", {"weight": masked}),
        ):
            with pytest.raises(ValueError, match="masked"):
                call()
    assert stats.rows == 0
