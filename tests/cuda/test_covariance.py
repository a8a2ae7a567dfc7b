"""`Covariance.update` and error feedback on device arrays, against float64 and the CPU."""

import pickle

import numpy as np
import pytest

import nq
from nq.arrays.error_feedback import compute_feedback_plans
from nq.bench import data
from nq.stats.covariance import compute_device_feedback
from tests.cuda.support import SIMULATED, ForeignArray
from tests.stats.test_covariance import (
    DEGENERATE_TRANSFORMS,
    compute_output_error,
    generate_correlated,
)
from tests.support import generate_normal

pytestmark = pytest.mark.gpu
HARDWARE_FORMATS = [] if SIMULATED else ["q6_k", "iq2_xs", "nvfp4", "q1_0"]


def assert_sums_match(actual, x):
    x = x.reshape(-1, x.shape[-1]).astype(np.float64)
    expected = x.T @ x
    norms = np.sqrt(expected.diagonal())
    assert (abs(actual - expected) <= 1e-5 * np.outer(norms, norms)).all()
    np.testing.assert_array_equal(actual, actual.T)


def compute_error_ratio(weight, format, x):
    """Return the output error of the GPU's result divided by that of the CPU's."""
    actual, expected = (
        nq.quantize(wrap(weight), format, covariance=nq.Covariance(x.shape[1]).update(wrap(x)))
        for wrap in (ForeignArray, np.asarray)
    )
    assert (actual.device, actual.flushed_blocks) == ("cuda:0", expected.flushed_blocks)
    return compute_output_error(actual.to_device("cpu"), weight, x) / compute_output_error(
        expected, weight, x
    )


@pytest.mark.parametrize("shape", [(1, 1), (2051, 75), *([] if SIMULATED else [(5000, 2053)])])
def test_sums_match_float64(shape):
    x = generate_correlated(*shape).astype(np.float32)
    stats = nq.Covariance(shape[1]).update(ForeignArray(x)).update(ForeignArray(x[:3]))
    assert_sums_match(stats.sums, np.concatenate([x, x[:3]]))
    np.testing.assert_array_equal(stats.imatrix().sums, stats.sums.diagonal())
    assert (stats.rows, stats.calls) == (len(x) + len(x[:3]), 2)


@pytest.mark.parametrize(
    "view",
    [lambda a: a[0].T, lambda a: a[:, 1:4, ::-1], lambda a: a[1, 5], lambda a: a[0, :0]],
    ids=["transposed", "uneven rows", "vector", "empty"],
)
def test_update_reads_any_strides(view):
    x = ForeignArray(generate_normal(2, 21, 21).astype(np.float16), view)
    stats = nq.Covariance(21).update(x)
    assert_sums_match(stats.sums, x.host)
    assert (stats.rows, stats.calls) == (x.host.size // 21, 1)


def test_host_and_device_updates_mix_with_pickling_and_merging():
    x = generate_normal(6, 9, 13)
    stats = nq.Covariance(13).update(ForeignArray(x[0])).update(x[1]).update(ForeignArray(x[2]))
    assert_sums_match(stats.values() * 27, x[:3])
    np.testing.assert_array_equal(stats.imatrix().sums, stats.sums.diagonal())
    copy = pickle.loads(pickle.dumps(stats)).update(ForeignArray(x[3]))
    other = (
        nq.Covariance(13)
        .update(ForeignArray(x[4], device=int(SIMULATED)))
        .update(ForeignArray(x[5]))
    )
    assert_sums_match(copy.merge(other).sums, x)
    assert (copy.rows, copy.calls) == (54, 6)
    assert_sums_match(stats.sums, x[:3])
    stats.reset()
    assert_sums_match(stats.update(ForeignArray(x[5])).sums, x[5])


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "not finite"), (-np.inf, "not finite"), (1e20, "too large")]
)
def test_rejected_batch_leaves_every_expert_unchanged(value, cause):
    x, indices = generate_normal(8, 11), np.arange(8)[:, None] % 2
    stats = nq.Covariance(11, experts=2).update(ForeignArray(x), indices)
    expected = stats.sums
    x[7, 10] = value
    with pytest.raises(ValueError, match=f"row 7, column 10 is {cause}"):
        stats.update(ForeignArray(x), indices)
    np.testing.assert_array_equal(stats.sums, expected)
    assert (stats.rows.tolist(), stats.calls) == ([4, 4], 1)


def test_overflow_of_host_and_device_sums_together_is_rejected():
    x = np.full(3, 1.5e19, np.float32)
    for first, second in (
        (x, ForeignArray(x)),
        (ForeignArray(x), x),
        (ForeignArray(x), ForeignArray(x)),
    ):
        stats = nq.Covariance(3).update(first)
        with pytest.raises(ValueError, match="too large"):
            stats.update(second)
        assert_sums_match(stats.sums, x)


def test_update_that_commits_during_another_is_not_lost(monkeypatch):
    from nq.cuda.backend import BACKEND

    x = generate_normal(2, 4, 5)
    stats = nq.Covariance(5)
    add_outer_products = BACKEND.add_outer_products

    def add_after_other_update(*arguments):
        monkeypatch.undo()
        stats.update(ForeignArray(x[1]))
        return add_outer_products(*arguments)

    monkeypatch.setattr(BACKEND, "add_outer_products", add_after_other_update)
    assert_sums_match(stats.update(ForeignArray(x[0])).sums, x)
    assert stats.rows == 8


@pytest.mark.parametrize("name", ["q4_k", "iq1_s"])
def test_plan_matches_the_cpu(name):
    from nq.cuda.device import Queue, get_device
    from nq.cuda.factoring import PLAN_MATRICES

    format, stats = nq.formats[name], nq.Covariance(512).update(generate_correlated(900, 512))
    expected, _ = next(compute_feedback_plans(stats, format))
    actual = compute_device_feedback(stats, 0, format, "cuda:0")
    with Queue(get_device(0)) as queue:
        matrices = queue.download_array(
            actual.matrices.address, np.empty((2, 4, 256, 256), np.float32)
        )
    np.testing.assert_allclose(actual.importance, expected.plans["importance"], rtol=1e-4)
    for index, field in enumerate(PLAN_MATRICES):
        np.testing.assert_allclose(matrices[:, index], expected.plans[field], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["q4_0", "q4_k", *HARDWARE_FORMATS])
def test_output_error_matches_the_cpu(name):
    block_size = nq.formats[name].block_size
    row_count, column_count = (19, 3 * block_size) if SIMULATED else (333, 2816)
    x = generate_correlated(2 * column_count, column_count).astype(np.float32)
    assert (
        0.98 < compute_error_ratio(data.generate_weights(row_count, column_count), name, x) < 1.02
    )


@pytest.mark.slow
def test_output_error_matches_the_cpu_in_every_format(format):
    x = generate_correlated(1536, 768).astype(np.float32)
    assert 0.98 < compute_error_ratio(data.generate_weights(67, 768), format, x) < 1.02


@pytest.mark.parametrize("case", DEGENERATE_TRANSFORMS)
def test_output_error_matches_the_cpu_with_poor_statistics(case):
    x = DEGENERATE_TRANSFORMS[case](generate_correlated(300, 512))[:, :224].astype(np.float32)
    assert 0.9 < compute_error_ratio(data.generate_weights(67, 224), "q4_0", x) < 1.1


def test_bytes_are_independent_of_run_layout_and_location_of_sums(monkeypatch):
    weight = data.generate_weights(43, 160) if SIMULATED else data.generate_weights(1043, 2080)
    stats = nq.Covariance(weight.shape[1]).update(
        ForeignArray(generate_normal(99, weight.shape[1]))
    )
    expected = nq.quantize(ForeignArray(weight), "q4_0", covariance=stats)
    monkeypatch.setattr("nq.core.row_chunks.VIEW_ELEMENTS", weight.size // 2)
    transposed = ForeignArray(weight.T.copy(), lambda array: array.T[3:])
    for equivalent in stats, pickle.loads(pickle.dumps(stats)):
        actual = nq.quantize(transposed, "q4_0", covariance=equivalent)
        assert actual.tobytes() == expected[3:].tobytes()
    on_host = (nq.quantize(weight[:5], "q4_0", covariance=s).tobytes() for s in (stats, equivalent))
    assert next(on_host) == next(on_host)


def test_weights_and_sums_stay_on_the_device(monkeypatch):
    from nq.cuda.array import DeviceArray
    from nq.cuda.outer_products import DeviceSums
    from nq.cuda.storage import DeviceMatrix

    x = ForeignArray(generate_normal(99, 64))
    host_weight = generate_normal(5, 64) * np.arange(5, dtype="f4")[:, None]
    weight = ForeignArray(host_weight)
    quantized = nq.quantize(host_weight, "q8_0").to_device("cuda")
    monkeypatch.delattr(DeviceArray, "copy_to_host")
    monkeypatch.delattr(DeviceSums, "copy_to_host")
    monkeypatch.delattr(DeviceMatrix, "read_encoded")
    stats = nq.Covariance(64).update(x).update(x)
    for source in weight, quantized:
        assert nq.quantize(source, "q4_0", covariance=stats).device == "cuda:0"


def test_row_on_the_grid_is_stored_exactly():
    weight = generate_normal(5, 64)
    stats = nq.Covariance(64).update(ForeignArray(generate_normal(99, 64)))
    weight[3] = (np.arange(64) % 11 - 5) * 2.0**-7
    actual = nq.quantize(ForeignArray(weight), "q4_0", covariance=stats)
    assert actual.device == "cuda:0"
    np.testing.assert_array_equal(nq.dequantize(actual.to_device("cpu"))[3], weight[3])


def test_each_expert_has_its_own_sums():
    x = generate_correlated(200, 64).astype(np.float32)
    indices, weight = np.random.default_rng(0).choice([0, 2], (200, 2)), generate_normal(3, 5, 64)
    stats = nq.Covariance(64, experts=3).update(ForeignArray(x), ForeignArray(indices))
    actual = nq.quantize(ForeignArray(weight), "q4_0", covariance=stats)
    for expert in range(3):
        rows = x[np.nonzero(indices == expert)[0]]
        assert_sums_match(stats.sums[expert], rows)
        expert_stats = nq.Covariance(64).update(ForeignArray(rows))
        expected = nq.quantize(ForeignArray(weight[expert]), "q4_0", covariance=expert_stats)
        assert actual[expert].tobytes() == expected.tobytes()
    assert actual[1].tobytes() == nq.quantize(weight[1], "q4_0").tobytes()
    shared = nq.quantize(ForeignArray(weight), "q4_0", covariance=expert_stats)
    assert shared[2].tobytes() == actual[2].tobytes()


def test_invalid_weights_and_sums_are_reported():
    weight = generate_normal(5, 64)
    stats = nq.Covariance(64).update(ForeignArray(generate_normal(99, 64)))
    indefinite = nq.Covariance.from_sums(3 - 2 * np.eye(64), 1000)
    with pytest.raises(ValueError, match="not positive definite"):
        nq.quantize(ForeignArray(weight), "q4_0", covariance=indefinite)
    weight[3, 40] = np.inf
    with pytest.raises(ValueError, match="row 3, column 40 is not finite"):
        nq.quantize(ForeignArray(weight), "q4_0", covariance=stats)


def test_benchmark_rows_report_times_and_errors(monkeypatch):
    from nq.bench import gpu_calibration

    monkeypatch.setattr(gpu_calibration, "WIDTH", 64)
    monkeypatch.setattr("nq.bench.timing.ROUND_COUNT", 1)
    tables = gpu_calibration.build_tables([nq.formats["q4_0"]])
    update, feedback = (case() for _, rows in tables.values() for case in rows.values())
    assert list(update.seconds) == list(feedback.seconds) == ["nq", "CPU"]
    assert update.errors["nq"] < 1e-6
    assert feedback.errors["nq"] == pytest.approx(feedback.errors["CPU"], rel=0.02)
