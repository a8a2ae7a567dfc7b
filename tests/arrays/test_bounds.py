"""No public call reads or writes outside its arrays, whatever their sizes and layouts."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

import nq
from nq.models import Cache, Decoder
from tests.guard_pages import EDGES, copy_with_guard_pages, guard_allocations
from tests.models.tiny_models import save_gguf_model
from tests.support import DTYPES, WEIGHT_CONVERTERS, generate_normal, generate_random_blocks

ROW_COUNTS, TOKEN_COUNTS = (0, 1, 17, 67), (0, 1, 3, 17, 131)
# Instruction sets differ most in how they load part of a vector of 16-bit elements.
FLOAT_DTYPES = ["f8", "f4", pytest.param("f2", marks=pytest.mark.every_isa), "bfloat16"]


def copy_misaligned(array, edge):
    data = copy_with_guard_pages(np.frombuffer(b"\0" + array.tobytes(), np.uint8), edge)
    return np.ndarray(array.shape, array.dtype, data, 1)


LAYOUTS = [
    copy_with_guard_pages,
    copy_misaligned,
    lambda array, edge: copy_with_guard_pages(array.T, edge).T,
    lambda array, edge: copy_with_guard_pages(array[::-1], edge)[::-1],
]


def assert_accesses_in_bounds(run_operations, *arrays, layouts=LAYOUTS):
    """Assert that `run_operations` returns the same arrays for each layout and guarded edge."""
    expected = run_operations(*(array.copy() for array in arrays))
    for layout in layouts:
        run_operations(*(layout(array, "end") for array in arrays))  # compiles
        for edge in EDGES:
            guarded_arrays = [layout(array, edge) for array in arrays]
            with guard_allocations(edge):
                results = run_operations(*guarded_arrays)
            for actual, reference in zip(results, expected, strict=True):
                assert actual.shape == reference.shape
                tolerance = 1e-5 * float(np.abs(reference.astype(float)).max(initial=0))
                assert (np.abs(actual.astype(float) - reference.astype(float)) <= tolerance).all()


def as_bytes(w):
    return np.frombuffer(w.tobytes(), np.uint8)


def wrap_read_only(blocks, format, shape):
    """Wrap `blocks` without copying, like the tensors of a memory-mapped file."""
    blocks.flags.writeable = False
    return nq.QArray.frombuffer(blocks, format, shape)


def check_quantize_bounds(format):
    def run_operations(weight, imatrix=None):
        return [as_bytes(nq.quantize(weight, format, imatrix))]

    for row_count, block_count in [(0, 1), (1, 1), (1, 3), (17, 1), (35, 3)]:
        weight = generate_normal(row_count, block_count * format.block_size)
        assert_accesses_in_bounds(run_operations, weight)
        assert_accesses_in_bounds(
            run_operations,
            weight,
            generate_normal(weight.shape[1]) ** 2,
            layouts=[copy_with_guard_pages],
        )


def check_stored_block_bounds(format):
    def run_operations(blocks, x, out, ids):
        w = wrap_read_only(blocks, format, out.shape)
        results = [nq.dequantize(w, out=out).copy(), as_bytes(w[ids])]
        # The first product repacks `w` into panels.
        results += [x[-token_count:] @ w.T for token_count in TOKEN_COUNTS[1:]]
        results += [nq.matmul(x[-token_count:], w.T, act="float32") for token_count in (1, 3)]
        return [*results, nq.dequantize(w), as_bytes(w), as_bytes(w[ids])]

    for row_count, block_count in product(ROW_COUNTS, (1, 3)):
        column_count, ids = block_count * format.block_size, np.arange(row_count)[::-3]
        arrays = (
            generate_random_blocks(format, row_count, column_count),
            generate_normal(131, column_count),
            generate_normal(row_count, column_count),
        )
        assert_accesses_in_bounds(run_operations, *arrays, ids, layouts=LAYOUTS[:2])


@pytest.mark.parametrize("check", [check_quantize_bounds, check_stored_block_bounds])
def test_every_format_stays_in_bounds(check, format):
    check(format)


@pytest.mark.every_isa
def test_stored_blocks_stay_in_bounds_on_every_isa():
    check_stored_block_bounds(nq.formats["q4_0"])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_float_conversions_stay_in_bounds(dtype):
    def run_operations(x, out):
        codes = nq.quantize(x, nq.Int8(symmetric=False))
        results = [nq.Imatrix(x.shape[1]).update(x).sums, as_bytes(codes)]
        if x.shape[1] % 32 == 0:
            w = nq.quantize(x, "q8_0")
            results += [as_bytes(w), nq.dequantize(w, out=out).copy()]
        return [*results, nq.dequantize(codes, out=out)]

    for shape in [*product(ROW_COUNTS, (1, 7, 32, 77)), (700, 801)]:
        assert_accesses_in_bounds(
            run_operations, generate_normal(*shape).astype(dtype), np.zeros(shape, dtype)
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_activations_of_every_dtype_stay_in_bounds(dtype):
    w = nq.quantize(generate_normal(17, 96), "q4_0")

    def run_operations(x, out):
        return [nq.matmul(x, w.T, act="float32"), w @ x.T, nq.matmul(x, w.T, out=out)]

    for token_count in TOKEN_COUNTS:
        assert_accesses_in_bounds(
            run_operations,
            generate_normal(token_count, 96).astype(dtype),
            generate_normal(token_count, 17),
        )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dense_matmul_stays_in_bounds(dtype):
    def run_operations(weight, x, out):
        return [nq.Linear(weight)(x), nq.matmul(x, weight.T, act="float32", out=out)]

    for row_count, column_count, token_count in [
        *product(ROW_COUNTS, (0, 1, 7, 77), (*TOKEN_COUNTS, 25)),
        (301, 1103, 83),
    ]:
        # Representable in bfloat16, because only some kernels round activations to it.
        x = generate_normal(token_count, column_count, seed=1).astype("bfloat16").astype("f4")
        weight = generate_normal(row_count, column_count).astype(dtype)
        assert_accesses_in_bounds(
            run_operations, weight, x, generate_normal(token_count, row_count)
        )


def test_int8_products_on_either_axis_stay_in_bounds():
    def run_operations(codes, x, y):
        w = wrap_read_only(codes, nq.Int8(scale=0.5, zero_point=3), codes.shape)
        return [x @ w.T, y @ w, nq.dequantize(w.T), nq.dequantize(w.flip())]

    for row_count, column_count, token_count in product(
        ROW_COUNTS, (0, 1, 7, 77), TOKEN_COUNTS[1:]
    ):
        codes = generate_normal(row_count, column_count, scale=30).astype(np.int8)
        arrays = (
            codes,
            generate_normal(token_count, column_count),
            generate_normal(token_count, row_count),
        )
        assert_accesses_in_bounds(run_operations, *arrays, layouts=LAYOUTS[:2])


def test_non_temporal_stores_stay_in_bounds(monkeypatch):
    monkeypatch.setattr("nq.cpu.storage.MIN_NONTEMPORAL_BYTES", 0)
    for shape, dtype in product(product(ROW_COUNTS, (32, 608)), ("f4", "f8")):
        w = nq.quantize(generate_normal(*shape), "q4_0")
        assert_accesses_in_bounds(
            lambda out, w=w: [nq.dequantize(w, out=out)], np.zeros(shape, dtype)
        )


@pytest.mark.parametrize("weight_type", WEIGHT_CONVERTERS)
def test_expert_layers_and_statistics_stay_in_bounds(weight_type):
    def run_operations(stack, biases, x, indices, out):
        layer = nq.Linear(WEIGHT_CONVERTERS[weight_type](stack), biases)
        with layer.track() as stats:
            y = layer(x, indices, act="float32", out=out)
        unbiased = nq.gather_matmul(x, layer.weight, indices, act="float32")
        return [y, unbiased, stats.sums, nq.Covariance(32, 3).update(x, indices).sums]

    for row_count, token_count, k in [*product((0, 1, 16, 19), (0, 1, 17), (0, 2)), (67, 501, 2)]:
        indices = np.random.default_rng(0).integers(0, 3, (token_count, k))
        arrays = (
            generate_normal(3, row_count, 32),
            generate_normal(3, row_count),
            generate_normal(token_count, 32),
            indices,
        )
        assert_accesses_in_bounds(
            run_operations, *arrays, generate_normal(token_count, k, row_count)
        )


@pytest.mark.parametrize("weight_type", WEIGHT_CONVERTERS)
def test_embedding_lookup_stays_in_bounds(weight_type):
    def run_operations(table, bias, ids):
        layer = nq.Embedding(WEIGHT_CONVERTERS[weight_type](table), bias)
        first_result = layer(ids)
        nq.Linear(layer.weight)(bias)  # repacks into panels, as a tied head does
        return [first_result, layer(ids)]

    for row_count, id_count in product(ROW_COUNTS[1:], (0, 1, 19, 700)):
        assert_accesses_in_bounds(
            run_operations,
            generate_normal(row_count, 96),
            generate_normal(96),
            ~np.arange(id_count) % row_count,
        )


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_covariance_update_stays_in_bounds(dtype):
    def run_operations(x):
        return [nq.Covariance(x.shape[1]).update(x).sums]

    for shape in product(TOKEN_COUNTS, (1, 7, 77, 301)):
        assert_accesses_in_bounds(run_operations, generate_normal(*shape).astype(dtype))


@pytest.mark.parametrize("name", ["q4_0", "q2_k"])
def test_error_feedback_stays_in_bounds(name):
    column_count = {"q4_0": 11 * 32, "q2_k": 2 * 256}[name]
    stats = nq.Covariance(column_count).update(generate_normal(50, column_count))

    def run_operations(weight):
        return [as_bytes(nq.quantize(weight, name, covariance=stats))]

    for row_count in (1, 67):
        assert_accesses_in_bounds(
            run_operations, generate_normal(row_count, column_count), layouts=LAYOUTS[::3]
        )


@pytest.mark.parametrize(
    "options",
    [
        {"head_counts": (6, 2), "head_size": 10, "hidden_size": 37},
        {
            "architecture": "qwen3",
            "head_counts": (8, 2),
            "hidden_size": 64,
            "format": "q8_0",
            "tied": True,
        },
    ],
)
def test_decoder_stays_in_bounds(options, tmp_path):
    path = save_gguf_model(tmp_path / "model.gguf", **options)

    def run_operations(token_ids, slots, states):
        decoder = Decoder(path)
        cache = Cache(decoder, 3)
        steps = [decoder(token_ids[:, :length], cache, slots=slots) for length in (1, 63, 1, 65)]
        return [
            *steps,
            decoder.block(1)(states),
            decoder.apply_final_norm(states),
            *decoder.walk([token_ids]),
        ]

    token_ids = np.random.default_rng(0).integers(400, size=(2, 65))
    assert_accesses_in_bounds(
        run_operations, token_ids, np.array([2, 0]), generate_normal(2, 3, options["hidden_size"])
    )


@pytest.mark.parametrize("convert", [np.float64, np.asfortranarray])
def test_replaced_layer_may_return_other_dtype_or_layout(convert, tmp_path):
    class ConvertingLinear(nq.Linear):
        def __call__(self, x):
            return convert(super().__call__(x))

    block, x = Decoder(save_gguf_model(tmp_path / "model.gguf")).block(0), generate_normal(2, 3, 64)
    expected = block(x)
    block.linears = {name: ConvertingLinear(layer.weight) for name, layer in block.linears.items()}
    np.testing.assert_array_equal(block(x), expected)


def test_threads_may_grow_one_kv_cache_concurrently(tmp_path):
    decoder = Decoder(save_gguf_model(tmp_path / "model.gguf"))
    prompts = [np.arange(length)[None] % 400 for length in (1, 700, 70, 300)]
    expected = [decoder(prompt, last=True) for prompt in prompts]

    def extend_sequence(cache, slot):
        return decoder(prompts[slot], cache, slots=[slot], last=True)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            results = pool.map(extend_sequence, [Cache(decoder, 4)] * 4, range(4))
            np.testing.assert_array_equal(list(results), expected)


INVALID_OUT_FACTORIES = {
    "must have shape": lambda shape: np.empty((*shape[:-1], shape[-1] - 1), np.float32),
    "must be|dtype must": lambda shape: np.empty(shape, np.int8),
    "not >f4": lambda shape: np.empty(shape, ">f4"),
    "read-only": lambda shape: np.frombuffer(bytes(4 * np.prod(shape)), "f4").reshape(shape),
    "NumPy array": lambda shape: memoryview(np.empty(shape, np.float32)),
}


@pytest.mark.parametrize("message", INVALID_OUT_FACTORIES)
@pytest.mark.parametrize("weight_type", WEIGHT_CONVERTERS)
def test_every_operation_rejects_invalid_out(weight_type, message):
    w = WEIGHT_CONVERTERS[weight_type](generate_normal(5, 32))
    stack = WEIGHT_CONVERTERS[weight_type](generate_normal(2, 5, 32))
    x = generate_normal(3, 32)
    operations = [
        ((3, 5), lambda out: nq.matmul(x, w.T, out=out)),
        ((5, 3), lambda out: nq.matmul(w, x.T, out=out)),
        ((3, 5), lambda out: nq.Linear(w)(x, out=out)),
        ((3, 1, 5), lambda out: nq.gather_matmul(x, stack, [[1]] * 3, out=out)),
        ((3, 1, 5), lambda out: nq.Linear(stack)(x, [[1]] * 3, out=out)),
    ]
    if isinstance(w, nq.QArray):
        operations += [(a.shape, lambda out, a=a: nq.dequantize(a, out=out)) for a in (w, w.T)]
    for shape, operation in operations:
        with pytest.raises((ValueError, TypeError), match=message):
            operation(INVALID_OUT_FACTORIES[message](shape))


@pytest.mark.parametrize(
    "index", [np.int8(-1), np.int64(-(2**63)), np.uint8(3), np.int64(2**32), np.uint64(2**63)]
)
@pytest.mark.parametrize("weight_type", WEIGHT_CONVERTERS)
def test_every_operation_rejects_out_of_range_index(weight_type, index):
    stack = WEIGHT_CONVERTERS[weight_type](generate_normal(3, 3, 32))
    x = generate_normal(1, 32)
    indices = np.array([[index]])
    for operation in (
        lambda: nq.gather_matmul(x, stack, indices),
        lambda: nq.Linear(stack, generate_normal(3, 3))(x, indices),
        lambda: nq.Embedding(stack[0])(indices),
        lambda: nq.Imatrix(32, 3).update(x, indices),
        lambda: nq.Covariance(32, 3).update(x, indices),
    ):
        with pytest.raises(ValueError, match=f"index {index} is out of range"):
            operation()


def test_out_may_alias_any_operand():
    a, b = generate_normal(64, 64), generate_normal(64, 64, seed=1)
    for index in (0, 1):
        operands = [a.copy(), b.copy()]
        np.testing.assert_allclose(nq.matmul(*operands, out=operands[index]), a @ b, atol=2e-8)
    stack = generate_normal(2, 64, 64)
    x = generate_normal(2, 64)
    indices = np.arange(128).reshape(2, 64) % 2
    expected = nq.gather_matmul(x, stack, indices)
    np.testing.assert_array_equal(nq.gather_matmul(x, stack, indices, out=stack), expected)


def test_out_may_alias_indices():
    layer = nq.Linear(generate_normal(3, 2, 32), generate_normal(3, 2))
    x = generate_normal(40_000, 32)
    indices = np.arange(40_000)[:, None] % 3
    expected = layer(x, indices)
    np.testing.assert_array_equal(layer(x, indices, out=indices.view("f4")[:, None]), expected)


def test_layer_keeps_shape_when_source_array_is_resized():
    weight, x, ids = generate_normal(8, 64), generate_normal(3, 64), np.arange(2000) % 8
    linear, table = nq.Linear(weight), nq.Embedding(weight, generate_normal(64))
    expected = linear(x), table(ids)
    weight.resize(512, 1, refcheck=False)  # in place, with the same buffer
    np.testing.assert_array_equal(
        linear(x, out=copy_with_guard_pages(generate_normal(3, 8))), expected[0]
    )
    np.testing.assert_array_equal(table(ids), expected[1])
