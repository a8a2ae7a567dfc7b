"""A custom `Format` supports every operation with no code other than its description."""

import pickle

import numpy as np
import pytest

import nq
from nq.bench.data import compute_relative_error, generate_imatrix
from nq.blocks.codes import Table
from nq.blocks.fields import Half, Integer, view
from nq.blocks.format import Search
from tests.support import generate_normal

LEVELS = (-90, -52, -28, -9, 9, 28, 52, 100)
# 64 weights in 27 bytes: a float16, two 4-bit sub-scales, then contiguous 3-bit codes.
TOY = nq.Format(
    "toy",
    ggml_id=-1,
    scale=Half(view(0, 16)),
    subscales=Integer(view(2, 4, count=2), zero=8),
    codes=Table(view(3, 3, count=64), LEVELS),
    search=Search(starts=((100,), (-90,), (115,)), subscale_deltas=((0,), (-1,), (1,))),
)


def decode_reference(data):
    for start in range(0, len(data), 27):
        block = data[start : start + 27]
        scale, codes = (
            np.frombuffer(block[:2], "<f2").astype("f4")[0],
            int.from_bytes(block[3:], "little"),
        )
        for i in range(64):
            yield scale * ((block[2] >> 4 * (i // 32) & 15) - 8) * LEVELS[codes >> 3 * i & 7]


@pytest.mark.every_isa
def test_custom_format_supports_every_operation():
    weight = generate_normal(2, 21, 192)
    w = nq.quantize(weight, TOY, generate_imatrix(192))
    dense = np.array(list(decode_reference(w.tobytes()))).reshape(weight.shape)
    assert compute_relative_error(dense, weight, generate_imatrix(192)) < 0.2
    np.testing.assert_array_equal(nq.dequantize(pickle.loads(pickle.dumps(w))), dense)
    for token_count, act in (1, "int8"), (130, "int8"), (3, "float32"):
        x = generate_normal(token_count, 192, seed=1)
        assert compute_relative_error(nq.matmul(x, w[1].T, act=act), x @ dense[1].T) < 0.01
    assert compute_relative_error(nq.gather_matmul(x, w, [[1]] * 3)[:, 0], x @ dense[1].T) < 0.01
    np.testing.assert_array_equal(nq.dequantize(w[:, ::5, 64:]), dense[:, ::5, 64:])
