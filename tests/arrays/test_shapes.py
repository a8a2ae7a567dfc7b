"""Indexing and shape operations on a `QArray`, compared with NumPy on its dequantized values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import nq
from nq.arrays.block_indexing import BlockLayout
from tests.support import generate_normal, generate_random_qarray, measure_peak_memory

SHAPE = (3, 17, 96)
SWAPPED_BLOCK_COLUMNS = np.r_[64:96, 0:32]
BLOCK_OPERATIONS = {
    "reshape leading": lambda a: a.reshape(-1, 96),
    "reshape blocks": lambda a: np.reshape(a, (9, -1, 32)),
    "swapaxes": lambda a: a.swapaxes(0, -2),
    "transpose": lambda a: a.transpose(1, 0, 2),
    "flip": lambda a: np.flip(a, (0, 1)),
    "take rows": lambda a: a.take([[16, -1], [0, 3]], axis=1),
    "take one": lambda a: np.take(a, 2, 0),
    "take blocks": lambda a: np.take(a, SWAPPED_BLOCK_COLUMNS, -1),
    "rows along": lambda a: np.take_along_axis(a, np.arange(6).reshape(3, 2, 1), 1),
    "blocks along rows": lambda a: np.take_along_axis(
        a, (np.arange(96) // 32).reshape(1, 1, 96), 0
    ),
    "blocks along columns": lambda a: np.take_along_axis(
        a, np.array([[SWAPPED_BLOCK_COLUMNS], [np.r_[:64]], [SWAPPED_BLOCK_COLUMNS]]), 2
    ),
    "broadcast": lambda a: np.broadcast_to(a[:, :1], (2, 3, 4, 96)),
    "slices": lambda a: a[1:, ::-3],
    "one row": lambda a: a[2, -1],
    "no rows": lambda a: a[:, :0, 32:],
    "last slice": lambda a: a[..., None, 32:96],
    "index arrays": lambda a: a[[0, 2], [5, 6]],
    "ids": lambda a: a[0][np.array([[-1, 3], [3, 0]], np.int8)],
    "mask": lambda a: a[np.arange(51).reshape(3, 17) % 4 == 0],
    "column mask": lambda a: a[..., np.arange(96) > 31],
    "concatenate": lambda a: np.concatenate([a, a[:, 4:6]], axis=1),
    "concatenate blocks": lambda a: np.concatenate([a, a[..., :32]], axis=-1),
}
ELEMENT_OPERATIONS = {
    "reshape": lambda a: a.reshape(-1, 16),
    "swap last": lambda a: np.swapaxes(a, 1, 2),
    "transpose all": lambda a: a.transpose(),
    "flip all": np.flip,
    "flip last": lambda a: np.flip(a, -1),
    "take": lambda a: a.take(np.r_[1:33], axis=2),
    "take flat": lambda a: a.take([5]),
    "take along": lambda a: np.take_along_axis(a, np.arange(96).reshape(1, 1, 96) % 3, 0),
    "slice": lambda a: a[..., 16:48],
    "stride": lambda a: a[:, :, ::3],
    "element": lambda a: a[0, 1, 2],
    "paired": lambda a: a[np.zeros(32, int), 0, np.arange(32)],
}


def assert_commutes_with_dequantize(operation, w):
    result = operation(w)
    assert isinstance(result, nq.QArray)
    assert result.format == w.format
    np.testing.assert_array_equal(nq.dequantize(result), operation(nq.dequantize(w)), strict=True)


@pytest.mark.parametrize("name", BLOCK_OPERATIONS)
def test_block_formats_allow_leading_axes_and_whole_blocks(name):
    w = nq.quantize(generate_normal(*SHAPE), "q5_0")
    assert_commutes_with_dequantize(BLOCK_OPERATIONS[name], w)
    w.reshape(-1, 96) @ generate_normal(96)  # repacks `w` into panels
    assert_commutes_with_dequantize(BLOCK_OPERATIONS[name], w)


@pytest.mark.parametrize("name", ELEMENT_OPERATIONS)
def test_block_formats_reject_operations_that_split_blocks(name):
    with pytest.raises(ValueError, match=r"nq\.dequantize"):
        ELEMENT_OPERATIONS[name](nq.quantize(generate_normal(*SHAPE), "q5_0"))


@pytest.mark.parametrize("name", BLOCK_OPERATIONS | ELEMENT_OPERATIONS)
def test_int8_allows_any_axis(name):
    assert_commutes_with_dequantize(
        (BLOCK_OPERATIONS | ELEMENT_OPERATIONS)[name],
        nq.quantize(generate_normal(*SHAPE), nq.Int8(False)),
    )


@given(basic_indices((3, 4, 64), allow_newaxis=True), st.booleans())
def test_any_basic_index_is_correct_or_rejected(key, selects_full_rows):
    w = nq.quantize(generate_normal(3, 4, 64), "q8_0")
    dense = np.broadcast_to(np.arange(64), (3, 4, 64))
    key = (
        (*np.index_exp[key][:1], ...) if selects_full_rows and ... not in np.index_exp[key] else key
    )
    columns = dense[key]
    if columns.size and columns.shape[-1:] == (64,) and columns.flat[1] == 1:
        assert_commutes_with_dequantize(lambda a: a[key], w)
    elif columns.shape[-1:] not in ((32,), (64,)):
        with pytest.raises(ValueError, match="dequantize"):
            w[key]


@pytest.mark.every_isa
def test_rows_are_gathered_from_panels(format):
    w, ids = generate_random_qarray(format, 160, 512), np.random.default_rng(0).integers(0, 160, 21)
    expected = w[ids].tobytes()
    w @ generate_normal(512)
    assert w[ids].tobytes() == expected


@pytest.mark.parametrize(
    "select",
    [
        lambda w: w[np.array([5, 99_999])],
        lambda w: w[[5, -1]],
        lambda w: w[7],
        lambda w: w[-3:, :32],
        lambda w: w.take([5], axis=0),
        lambda w: w.reshape(-1, 4, 64)[9, 1:],
    ],
)
def test_lookup_allocates_only_for_selected_rows(select):
    w = nq.QArray.frombuffer(bytes(100_000 * 68), "q8_0", (100_000, 64))
    w @ generate_normal(64)
    assert measure_peak_memory(lambda: nq.dequantize(select(w))) < 20_000


@given(st.data())
def test_leading_axis_indexing_matches_numpy(data):
    def make_key(size):
        indices = st.integers(-size, size - 1)
        return st.one_of(indices, st.slices(size), st.lists(indices, min_size=2, max_size=2))

    w = nq.quantize(generate_normal(5, 3, 4, 32), "q8_0")
    for axis_count in (1, 2, 3):
        key = data.draw(st.tuples(*map(make_key, w.shape[:axis_count])))
        assert_commutes_with_dequantize(lambda a, key=key: a[key], w)


@pytest.mark.parametrize("key", [3, [0, -4], np.array([3]), (0, 0, 0), "a", 1.5])
def test_invalid_index_raises_index_error(key):
    with pytest.raises(IndexError):
        nq.quantize(generate_normal(3, 32), "q8_0")[key]


def test_concatenate_requires_matching_formats():
    w = nq.quantize(generate_normal(3, 32), "q8_0")
    assert nq.concatenate([w, w[:1]]).tobytes() == w.tobytes() + w[0].tobytes()
    with pytest.raises(ValueError, match=r"cannot concatenate .*q8_0.* with .*q4_0"):
        nq.concatenate([w, nq.quantize(w, "q4_0")])
    with pytest.raises(ValueError, match="cannot concatenate"):
        nq.concatenate(
            [nq.quantize(generate_normal(3, scale=scale), nq.Int8()) for scale in (1, 2)]
        )
    with pytest.raises(TypeError, match="QArrays"):
        np.concatenate([w, generate_normal(3, 32)])


@pytest.mark.parametrize(
    "select",
    [
        lambda a: a[64:320],
        lambda a: a[-32:],
        lambda a: a[np.arange(-64, 0)],
        lambda a: a.take(np.arange(32, 96)),
        lambda a: np.take_along_axis(a, np.arange(32, 96), 0),
        lambda a: a.reshape(4, -1)[:, 32:64],
        lambda a: a.reshape(2, -1, 32)[1, 5],
        lambda a: a.reshape(2, -1, 32)[..., [-1, 3], :],
        lambda a: a.reshape(2, -1, 32).take([7], axis=1),
    ],
)
def test_selection_from_long_axis_allocates_for_result_only(select):
    part = generate_random_qarray(nq.formats["q8_0"], 1, 1 << 14).reshape(-1)
    flat = nq.concatenate([part] * 128)
    assert measure_peak_memory(lambda: select(flat)) < 20_000
    assert_commutes_with_dequantize(select, flat)


@pytest.mark.parametrize(
    "select",
    [lambda a: a[3:10], lambda a: a[[-1, 5, 70, 5]], lambda a: a[77], lambda a: a.take([9])],
)
def test_lazy_selection_from_long_row_decodes_only_its_blocks(select):
    flat = nq.concatenate([nq.quantize(generate_normal(1 << 14), "q8_0")] * 128)
    value = nq.dequantize(nq.lazy(flat))
    assert measure_peak_memory(lambda: select(value).result()) < 50_000
    np.testing.assert_array_equal(select(value).result(), select(nq.dequantize(flat)), strict=True)


@given(st.data())
def test_row_indices_match_numpy_for_any_key(data):
    def make_key(length):
        indices = st.integers(-length, length - 1)
        mask = st.lists(st.booleans(), min_size=length, max_size=length)
        return st.one_of(indices, st.slices(length), st.lists(indices, max_size=2), mask)

    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    keys = list(data.draw(st.tuples(*map(make_key, shape))))
    start = data.draw(st.integers(0, len(keys)))
    keys[start : start + data.draw(st.integers(0, 2))] = [...]
    keys.insert(data.draw(st.integers(0, len(keys))), data.draw(st.sampled_from([None, True])))
    blocks = BlockLayout((*shape, 32), "q8_0", 32)
    try:
        expected = blocks.list_row_indices()[*keys]
    except IndexError:
        with pytest.raises(IndexError):
            blocks.select_row_indices(tuple(keys))
    else:
        np.testing.assert_array_equal(blocks.select_row_indices(tuple(keys)), expected, strict=True)
