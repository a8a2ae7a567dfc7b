"""Products on tensor cores and without them, against float64."""

import ctypes
import warnings

import numpy as np
import pytest

import nq
from nq.bench.graphs import get_first_gpu
from nq.core.operands import as_dense
from tests.cuda.support import SIMULATED, ForeignArray, assert_close_product, hardware_only
from tests.support import generate_normal, generate_random_qarray

pytestmark = pytest.mark.gpu

# By tensor type, for the default `act`: the precision of float16, bfloat16 or nearly float32.
TOLERANCES = {"q4_0": 3e-3, "bfloat16": 1.5e-2, "float16": 2e-5, "float32": 2e-5, "int8": 2e-5}


def make_weight(tensor_type, *shape):
    """Return a weight on the GPU, and its dequantized values on the host."""
    values = generate_normal(*shape, seed=7)
    if tensor_type in nq.formats or tensor_type == "int8":
        host = nq.quantize(
            values, nq.Int8(symmetric=False) if tensor_type == "int8" else tensor_type
        )
        return host.to_device("cuda"), nq.dequantize(host)
    return as_dense(ForeignArray(values.astype(tensor_type))), values.astype(tensor_type)


@pytest.fixture
def clear_plans():
    from nq.cuda.weights import get_planner

    get_planner.cache_clear()
    yield
    get_planner.cache_clear()


@pytest.fixture
def set_tiling(monkeypatch, clear_plans):
    from nq.cuda import tiling
    from nq.cuda.tensor_cores import Tiling

    def set_fields(fields, split_count):
        forced_tiling = Tiling(*fields)
        if (
            forced_tiling.wgmma_slice_count
            and not SIMULATED
            and get_first_gpu().properties.capability != (9, 0)
        ):
            pytest.skip("wgmma needs sm_90")

        def choose_tiling(problem):
            term_count = tiling.count_activation_terms(problem)
            return forced_tiling._replace(activation_term_count=term_count), split_count

        monkeypatch.setattr(tiling, "choose_tiling", choose_tiling)

    return set_fields


@pytest.fixture
def without_tensor_cores(monkeypatch, clear_plans):
    monkeypatch.setattr("nq.cuda.weights.iterate_candidate_plans", lambda problem: ())


@pytest.mark.parametrize(
    ("tensor_type", "shape", "token_count", "fields", "split_count"),
    [
        ("q4_0", (35, 32 * 21), 17, (16, 2, 1, 2, 1, 3), 2),
        ("q4_0", (67, 32 * 13), 9, (16, 1, 4, 1, 2, 3, 4), 1),
        ("q4_k", (3, 256 * 5), 2, (8, 1, 1, 2, 2, 2), 1),
        ("float32", (17, 132), 3, (8, 1, 4, 1, 1, 3, 2), 2),
    ],
)
def test_each_tiling_matches_float64(
    tensor_type, shape, token_count, fields, split_count, set_tiling
):
    set_tiling(fields, split_count)
    (w, values), x = make_weight(tensor_type, *shape), generate_normal(token_count, shape[1])
    assert_close_product(nq.matmul(x, w.T), x, values, TOLERANCES.get(tensor_type, 3e-3))


@pytest.mark.parametrize("tensor_type", TOLERANCES)
@pytest.mark.parametrize("token_count", [0, 1, 11])
def test_each_tensor_type_matches_float64(tensor_type, token_count):
    (w, values), x = make_weight(tensor_type, 19, 160), generate_normal(token_count, 160)
    tolerance = 2e-5 if (tensor_type, token_count) == ("bfloat16", 1) else TOLERANCES[tensor_type]
    y = nq.matmul(ForeignArray(x), w.T).copy_to_host()
    uses_dp4a = tensor_type in nq.formats and token_count == 1
    assert_close_product(y, round_to_int8(x) if uses_dp4a else x, values, tolerance)


def test_normalizer_covers_every_chunk_of_a_long_token():
    (w, values), x = make_weight("q4_0", 1, 32 * 66), generate_normal(2, 32 * 66)
    x[0, -1] = 1e6
    assert_close_product(x @ w.T, x, values)


def test_magnitudes_beyond_float16_keep_their_precision():
    """Rows and tokens of very different sizes each keep their relative precision."""
    weight = generate_normal(4, 64) * np.float32([[1e-25], [1e-6], [1e5], [1e15]])
    host = nq.quantize(weight, "mxfp4")
    x = generate_normal(3, 64) * np.float32([[1e-8], [1], [1e20]])
    assert_close_product(x @ host.to_device("cuda").T, x, nq.dequantize(host))


@pytest.mark.parametrize("has_tensor_cores", [True, False])
def test_outlier_does_not_reduce_precision_of_its_block(has_tensor_cores, request):
    if not has_tensor_cores:
        request.getfixturevalue("without_tensor_cores")
    weight, x = generate_normal(5, 1024), generate_normal(2, 1024, scale=1)
    weight[:, 77], x[0, 77] = 0, 3000
    host = nq.quantize(weight, "q4_0")
    y = x @ (w := host.to_device("cuda")).T
    assert_close_product(y[:1], x[:1], nq.dequantize(host), 3e-2)
    np.testing.assert_array_equal(y[1], (x[[1, 1]] @ w.T)[0])


def round_to_int8(x):
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(blocks * (1 / scales).astype(float)) * scales).reshape(x.shape)


def test_dp4a_matches_float64_in_every_format(format, without_tensor_cores):
    host, x = generate_random_qarray(format, 19, 768), generate_normal(1, 768)
    assert_close_product(x @ host.to_device("cuda").T, round_to_int8(x), nq.dequantize(host), 2e-5)


@pytest.mark.parametrize(
    ("name", "column_count"), [("q4_0", 32 * 75), ("q8_0", 32), ("q4_k", 256 * 17)]
)
@pytest.mark.parametrize("token_count", [2, 3, 11])
def test_dp4a_matches_float64_for_batches_and_long_rows(
    name, column_count, token_count, without_tensor_cores
):
    host = generate_random_qarray(nq.formats[name], 17, column_count)
    x = generate_normal(token_count, column_count)
    y = (ForeignArray(x) @ host.to_device("cuda").T).copy_to_host()
    assert_close_product(y, round_to_int8(x), nq.dequantize(host), 2e-5)


@pytest.mark.parametrize("act", ["int8", "float32"])
@pytest.mark.parametrize(("tensor_type", "index_dtype"), [("q4_0", "i4"), ("int8", "u1")])
def test_gather_matmul_matches_float64(tensor_type, index_dtype, act):
    """Experts start within a panel; one has more than a tile of tokens, and one has none."""
    (w, values), x = make_weight(tensor_type, 4, 11, 64), generate_normal(6, 1, 64)
    indices = np.array([[3, 3], [0, 3], [3, 1], [3, 3], [3, 0], [3, 3]], index_dtype)
    y = nq.gather_matmul(ForeignArray(x), w, ForeignArray(indices.T.copy(), np.transpose), act=act)
    actual, tolerance = y.copy_to_host(), TOLERANCES[tensor_type] if act == "int8" else 2e-5
    for (token, slot), expert in np.ndenumerate(indices):
        assert_close_product(actual[token, slot], x[token, 0], values[expert], tolerance)
    np.testing.assert_array_equal(nq.gather_matmul(x, w, indices, act=act), actual)


def test_expert_index_out_of_range_is_reported():
    (w, values), x = make_weight("q4_0", 2, 3, 32), generate_normal(3, 32)
    indices, out = np.array([[1], [2], [-1]], "i4"), ForeignArray(np.zeros((3, 1, 3), np.float32))
    with pytest.raises(ValueError, match="expert index -1 is out of range"):
        nq.gather_matmul(ForeignArray(x), w, indices)
    nq.gather_matmul(ForeignArray(x), w, ForeignArray(indices), out=out)
    with pytest.raises(ValueError, match="earlier gather_matmul on cuda:0 had an expert index"):
        out.base.copy_to_host()
    y = out.base.copy_to_host()
    assert np.isnan(y[1:]).all()
    assert_close_product(y[0, 0], x[0], values[1])


@pytest.mark.parametrize("is_faulty", [False, True])
def test_kernel_is_verified_once_and_the_status_is_cached(
    is_faulty, monkeypatch, tmp_path, clear_plans, recwarn
):
    from nq.cuda import plans, verification
    from nq.cuda.weights import get_planner

    gpu, measured, measure_error = get_first_gpu(), [], verification.measure_error
    monkeypatch.setattr(gpu, "properties", gpu.properties._replace(identity=str(tmp_path)))
    monkeypatch.setattr(
        verification, "measure_error", lambda *args: measured.append(1) or measure_error(*args)
    )
    warnings.simplefilter("always")
    if is_faulty:
        monkeypatch.setattr(plans.TensorCorePlan, "_launch_product", lambda *args: None)
    for _ in range(2):  # simulates two processes
        monkeypatch.setattr(verification, "_statuses", {})
        get_planner.cache_clear()
        (w, values), x = make_weight("q4_0", 3, 32), generate_normal(2, 32)
        assert_close_product(x @ w.T, x, values, 3e-2 if is_faulty else 3e-3)
    assert measured == [1]
    assert ["slower kernel" in str(w.message) for w in recwarn] == [True, True] * is_faulty


def test_cublas_plan_matches_float64(monkeypatch, clear_plans):
    from nq.cuda import cublas

    def multiply_on_host(queue, addresses, shape, strides):
        def view_matrix(address, dtype, row_count, column_count, stride):
            size = np.dtype(dtype).itemsize
            memory = (ctypes.c_char * (row_count * stride * size)).from_address(address)
            return np.ndarray((row_count, column_count), dtype, memory, 0, (stride * size, size))

        row_count, token_count, column_count = shape
        weights = view_matrix(addresses[0], "f2", row_count, column_count, column_count).astype(
            "f4"
        )
        x = view_matrix(addresses[1], "f2", token_count, column_count, strides[0]).astype("f4")
        view_matrix(addresses[2], "f4", token_count, row_count, strides[1])[:] = x @ weights.T

    if SIMULATED:
        monkeypatch.setattr(cublas, "multiply_float16", multiply_on_host)
    elif not cublas.load_cublas():
        pytest.skip("cuBLAS is not installed")
    monkeypatch.setattr(cublas, "SLAB_BYTES", 1)
    monkeypatch.setattr(
        "nq.cuda.weights.iterate_candidate_plans", lambda p: [cublas.CublasPlan(p, p.tensor_type)]
    )
    (w, values) = make_weight("q4_0", 37, 96)
    x = generate_normal(3, 96) * np.float32([[1], [1e9], [1e-9]])
    assert_close_product(x @ w.T, x, values)


@hardware_only
@pytest.mark.parametrize("tensor_type", [*nq.formats, "int8", "float16", "bfloat16", "float32"])
def test_real_sizes_give_the_same_bits_on_every_run(tensor_type):
    for shape, token_count in ((4099, 2816), 1), ((1000, 5376), 13), ((2049, 1280), 150):
        values, x = generate_normal(61, shape[1]), generate_normal(token_count, shape[1])
        if tensor_type in nq.formats:
            host = generate_random_qarray(nq.formats[tensor_type], 61, shape[1])[
                np.arange(shape[0]) % 61
            ]
            w, values = host.to_device("cuda"), nq.dequantize(host)
        else:
            w, values = make_weight(tensor_type, *shape)
        y = nq.matmul(x, w.T)
        assert_close_product(
            y, x, values, 3e-2 if token_count == 1 else TOLERANCES.get(tensor_type, 5e-3)
        )
        for _ in range(3):
            np.testing.assert_array_equal(nq.matmul(x, w.T), y)


@hardware_only
@pytest.mark.parametrize("token_count", [1, 700])
def test_gather_matmul_can_be_captured(token_count):
    cupy, (w, values) = pytest.importorskip("cupy"), make_weight("q4_k", 40, 200, 512)
    x, stream = generate_normal(token_count, 512), cupy.cuda.Stream(non_blocking=True)
    with stream:
        inputs, indices = cupy.asarray(x), cupy.zeros((token_count, 4), "i8")
        out = cupy.zeros((token_count, 4, 200), "f4")
        stream.begin_capture()
        nq.gather_matmul(inputs, w, indices, out=out, stream=stream.ptr)
        graph = stream.end_capture()
        indices.set(experts := np.random.default_rng(0).integers(0, 40, indices.shape))
        graph.launch()
        actual = out.get()
    for expert in range(40):
        tokens, slots = np.nonzero(experts == expert)
        assert_close_product(
            actual[tokens, slots], x[tokens], values[expert], 3e-2 if token_count == 1 else 5e-3
        )
