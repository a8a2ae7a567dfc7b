"""Arguments that are modified after a lazy call."""

import numpy as np
import pytest

import nq
from nq.core.argument_guards import SEGMENT_BYTES, guard_array
from nq.core.devices import get_cpu_backend
from tests.support import generate_normal

LARGE_SHAPE = 256, 1024  # four segments


@pytest.mark.parametrize(
    "select",
    [
        lambda a, indices: a[indices],
        lambda a, indices: a[indices, 32:],
        lambda a, indices: np.take(a, indices=indices, axis=0),
        lambda a, indices: nq.quantize(a, "q8_0").take(indices, 0),
        lambda a, indices: nq.dequantize(nq.quantize(a, "q8_0"))[:, indices],
    ],
)
@pytest.mark.parametrize("container", [list, np.array])
def test_indices_are_copied(select, container):
    weight, indices = generate_normal(8, 64), container([7, 2])
    value, expected = select(nq.lazy(weight), indices), select(weight, indices)
    indices[0] = 1
    assert value.result().tobytes() == expected.tobytes()


def test_imatrix_and_small_operands_are_copied():
    weight, x, imatrix = (
        generate_normal(8, 64),
        generate_normal(3, 64, seed=1),
        np.exp(generate_normal(64, scale=3)),
    )
    y = x @ nq.quantize(nq.lazy(weight), "q4_0", imatrix).T
    expected = x @ nq.quantize(weight, "q4_0", imatrix).T
    weight[...] = x[...] = imatrix[...] = 1
    np.testing.assert_array_equal(y.result(), expected)


@pytest.mark.parametrize(
    "build_graph",
    [
        lambda a: nq.lazy(a),
        lambda a: nq.lazy(a).reshape(-1, 32).T,
        lambda a: nq.lazy(a)[[200]],
        lambda a: nq.quantize(nq.lazy(a)[200:], "q8_0"),
        lambda a: nq.dequantize(nq.quantize(nq.lazy(a), "q8_0")),
        lambda a: a @ nq.lazy(generate_normal(2, 1024)).T,
        lambda a: nq.lazy(a.T[::-1]),
        lambda a: nq.lazy(a[:, 1::2]),
        lambda a: nq.lazy(np.broadcast_to(a, (2, *a.shape)))[1],  # a read-only view
    ],
)
@pytest.mark.parametrize("new_value", [1, np.nan])
def test_write_to_large_source_is_detected(build_graph, new_value):
    source = generate_normal(*LARGE_SHAPE)
    unaffected, value = build_graph(source), build_graph(source)
    assert unaffected.result().shape == value.shape
    source[200, 5] = new_value
    with pytest.raises(ValueError, match=r"source of a lazy value, of shape .* was modified"):
        value.result()


def test_write_after_view_is_computed_is_detected_by_save(tmp_path):
    source = generate_normal(*LARGE_SHAPE)
    (view := nq.lazy(source)[:8]).result()
    source[0, 0] = 1
    for value in view, nq.quantize(view, "q8_0"):
        with pytest.raises(ValueError, match="was modified"):
            nq.save(tmp_path / "a.gguf", {"weight": value})
    assert not list(tmp_path.iterdir())


def test_view_verifies_only_its_own_segments():
    source = generate_normal(*LARGE_SHAPE)
    value = nq.quantize(nq.lazy(source)[64:128], "q8_0")
    source[:64] = source[128:] = 0
    assert value.result().tobytes() == nq.quantize(source[64:128], "q8_0").tobytes()


def test_only_immutable_memory_has_no_guard(tmp_path):
    np.save(tmp_path / "a.npy", source := generate_normal(*LARGE_SHAPE))
    nq.save(tmp_path / "a.gguf", {"weight": source})
    for array, has_guard in (
        (nq.load(tmp_path / "a.gguf")["weight"][1:], False),
        (np.load(tmp_path / "a.npy", mmap_mode="r"), False),
        (np.frombuffer(source.tobytes(), np.float32), False),
        (np.load(tmp_path / "a.npy", mmap_mode="c"), True),
        (np.frombuffer(memoryview(source).toreadonly(), np.float32), True),
    ):
        guarded, guard = guard_array(array, "array")
        assert np.shares_memory(guarded, array)
        assert (guard is not None) == has_guard


@pytest.mark.every_isa
def test_checksum_depends_on_every_byte_and_on_order():
    def compute_checksum(array):
        return get_cpu_backend().compute_checksums(array.view(np.uint8), SEGMENT_BYTES).tobytes()

    data = np.zeros(1103, np.uint8)  # whole iterations, vectors, words and bytes
    variants = [data, *np.eye(data.size, dtype=np.uint8), *np.eye(data.size, dtype=np.uint8) << 7]
    for dtype in np.float16, np.float32, np.float64:
        values = generate_normal(1024).astype(dtype)
        variants += values, -values, 2 * values, values[::-1].copy(), np.roll(values, 256)
    assert len(set(map(compute_checksum, variants))) == len(variants)
