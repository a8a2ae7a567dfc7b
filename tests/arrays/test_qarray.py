"""`QArray`'s attributes, buffers, copying and memory use."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import nq
from tests.support import generate_normal, generate_random_blocks, run_script


def test_repr_and_attributes_describe_array():
    w = nq.quantize(generate_normal(3, 512), "Q4_K")
    assert repr(w) == "QArray((3, 512), q4_k, 4.5 bits/weight, cpu)"
    assert (w.shape, w.nbytes, w.format.block_size, w.device) == ((3, 512), 864, 256, "cpu")
    assert (w.T.shape, np.shape(w), len(w), w.T.T) == ((512, 3), (3, 512), 3, w)


@pytest.mark.parametrize(
    "operation",
    [
        np.asarray,
        np.sum,
        np.exp,
        lambda w: np.dot(generate_normal(32), w.T),
        lambda w: generate_normal(32) * w,
    ],
)
def test_numpy_never_dequantizes_implicitly(operation):
    with pytest.raises(TypeError):
        operation(nq.quantize(generate_normal(3, 32), "q8_0"))


def test_pickle_and_copy_preserve_array(format):
    w = nq.quantize(generate_normal(2, 3, 256), format)
    for duplicate in (pickle.loads(pickle.dumps(w)), copy.copy(w), copy.deepcopy(w)):
        assert (duplicate.shape, duplicate.format, duplicate.tobytes()) == (
            w.shape,
            format,
            w.tobytes(),
        )


def test_frombuffer_copies_only_writable_buffers():
    blocks = generate_random_blocks(nq.formats["q4_0"], 2, 64)
    buffer = bytearray(blocks)
    w = nq.QArray.frombuffer(buffer, "q4_0", (2, 64))
    buffer[:] = bytes(len(buffer))
    assert w.tobytes() == blocks.tobytes()
    blocks.flags.writeable = False
    assert np.shares_memory(
        nq.QArray.frombuffer(blocks, "q4_0", (2, 64)).storage.read_encoded(), blocks
    )


@pytest.mark.parametrize(
    ("size", "shape", "message"),
    [
        (35, (2, 32), "takes 36 bytes, but the buffer holds 35"),
        (36, (4, 16), "multiple"),
        (36, (-2, -32), "at least 0"),
    ],
)
def test_frombuffer_rejects_mismatched_size_or_shape(size, shape, message):
    with pytest.raises(ValueError, match=message):
        nq.QArray.frombuffer(bytes(size), "q4_0", shape)


@pytest.mark.parametrize("shape", [(500, 2048), (1, 1 << 20)])
def test_one_copy_of_weights_is_retained_after_use(shape):
    weight, x = generate_normal(*shape), generate_normal(shape[1])

    def quantize_and_use():
        w = nq.quantize(weight, "q4_0")
        _ = w @ x, w.tobytes(), nq.dequantize(w)
        return w

    quantize_and_use()
    tracemalloc.start()
    w = quantize_and_use()
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert w.nbytes <= retained_bytes <= 1.1 * w.nbytes


def test_importing_nq_defers_slow_imports():
    assert (
        run_script("import sys, nq; print({'numba', 'ml_dtypes', 'rich'} & set(sys.modules))")
        == "set()"
    )
