"""`nq.gather_matmul`, which multiplies each token by the experts that its indices select."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nq
from tests.support import generate_normal


def assert_matches_per_expert_matmul(x, experts, indices, **options):
    y = nq.gather_matmul(x, experts, indices, **options)
    assert y.shape == (*indices.shape, experts.shape[1])
    inputs = np.broadcast_to(
        x if x.ndim > indices.ndim else x[..., None, :], (*indices.shape, x.shape[-1])
    )
    for slot in np.ndindex(indices.shape):
        expected = nq.matmul(inputs[slot], experts[indices[slot]].T, **options)
        np.testing.assert_allclose(y[slot], expected, rtol=0, atol=5e-8)


def test_every_format_matches_per_expert_matmul(format):
    assert_matches_per_expert_matmul(
        generate_normal(1, 1, 256),
        nq.quantize(generate_normal(4, 19, 256), format),
        np.array([[3, 1]]),
    )


@pytest.mark.parametrize("weight_type", ["q4_0", "int8", "float16"])
@given(
    st.integers(1, 40),
    st.lists(st.integers(0, 9), max_size=2),
    st.integers(1, 3),
    st.integers(0, 2),
    st.sampled_from(["int8", "float32"]),
)
def test_each_slot_uses_its_indexed_expert(
    weight_type, row_count, batch_shape, k, input_shape_index, act
):
    stack = generate_normal(5, row_count, 64)
    experts = (
        stack.astype(weight_type)
        if weight_type == "float16"
        else nq.quantize(stack, nq.Int8() if weight_type == "int8" else weight_type)
    )
    indices = np.random.default_rng(row_count).integers(0, 5, (*batch_shape, k))
    assert_matches_per_expert_matmul(
        generate_normal(*batch_shape, *[(), (1,), (k,)][input_shape_index], 64),
        experts,
        indices,
        act=act,
    )


@pytest.mark.parametrize("row_count", [16, 19])
def test_batch_may_exceed_activation_buffer(row_count):
    experts = nq.quantize(generate_normal(2, row_count, 4096), "q4_0")
    x = generate_normal(2000, 4096)
    indices = np.random.default_rng(0).integers(0, 2, (2000, 1))
    expected = np.where(indices, x @ experts[1].T, x @ experts[0].T)
    np.testing.assert_allclose(nq.gather_matmul(x, experts, indices)[:, 0], expected, atol=1e-7)


def test_out_may_alias_activations():
    experts, x = nq.quantize(generate_normal(2, 32, 32), "q4_0"), generate_normal(3, 2, 32)
    indices = np.array([[1, 0]] * 3)
    expected = nq.gather_matmul(x, experts, indices)
    np.testing.assert_array_equal(nq.gather_matmul(x, experts, indices, out=x), expected)


def test_out_may_be_strided():
    experts, x = nq.quantize(generate_normal(2, 3, 32), "q8_0"), generate_normal(4, 2, 32)
    indices = np.array([[1, 0]] * 4)
    out = np.empty((3, 2, 4), np.float32).T
    assert nq.gather_matmul(x, experts, indices, out=out) is out
    np.testing.assert_array_equal(out, nq.gather_matmul(x, experts, indices))


@pytest.mark.parametrize(
    ("x_shape", "stack_shape", "indices", "message"),
    [
        ((1, 1, 32), (2, 3, 32), [[2]], "expert index 2 is out of range"),
        ((1, 1, 32), (2, 3, 32), [[-1]], "expert index -1 is out of range"),
        ((1, 3, 32), (2, 3, 32), [[0, 1]], "do not match expert indices"),
        ((1, 1, 64), (2, 3, 32), [[0]], "32 columns"),
        ((1, 1, 32), (3, 32), [[0]], r"\(experts, out, in\)"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(x_shape, stack_shape, indices, message):
    with pytest.raises(ValueError, match=message):
        nq.gather_matmul(
            generate_normal(*x_shape), nq.quantize(generate_normal(*stack_shape), "q8_0"), indices
        )
