"""Devices, streams, `out=` and other libraries' arrays."""

import gc
import pickle
import time
import weakref

import numpy as np
import pytest

import nq
from nq.bench.graphs import get_first_gpu
from nq.core.operands import as_dense
from tests.cuda.support import DlpackArray, ForeignArray, hardware_only, simulator_only
from tests.support import DTYPES, generate_normal

pytestmark = pytest.mark.gpu


@pytest.fixture
def w():
    return nq.quantize(generate_normal(5, 32), "q8_0").to_device("cuda")


@pytest.fixture
def driver_calls(monkeypatch):
    """A log of stream pairs that are ordered, blocking calls, and the stream of each launch."""
    driver, calls = get_first_gpu().driver, []
    launch = driver.launch_kernel
    monkeypatch.setattr(driver, "order_streams", lambda *streams: calls.append(streams))
    monkeypatch.setattr(
        driver, "launch_kernel", lambda *args: (calls.append(args[2]), launch(*args))
    )
    for name in ("synchronize_stream", "copy_to_device", "copy_to_host"):
        wrapped = getattr(driver, name)
        monkeypatch.setattr(
            driver, name, lambda *args, call=wrapped: (calls.append("wait"), call(*args))
        )
    return calls


def test_to_device_moves_weights_and_validates_the_name(w):
    assert w.to_device("CUDA") is w.to_device("cuda:0") is w
    assert repr(w).endswith("cuda:0)")
    assert pickle.loads(pickle.dumps(w)).device == "cuda:0"
    assert w.to_device("cpu").device == "cpu"
    with pytest.raises(ValueError, match="there is no cuda:99"):
        w.to_device("cuda:99")
    with pytest.raises(ValueError, match="unknown device 'gpu'"):
        w.to_device("gpu")


def test_result_is_on_the_device_of_the_activations(w):
    x = generate_normal(2, 32)
    on_host, on_device = x @ w.T, ForeignArray(x) @ w.T
    assert type(on_host) is np.ndarray
    assert on_device.__cuda_array_interface__["shape"] == (2, 5)
    np.testing.assert_array_equal(on_device.copy_to_host(), on_host)
    np.testing.assert_array_equal((w @ ForeignArray(x, np.transpose)).copy_to_host(), on_host.T)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.ravel()[:160].reshape(5, 32),
        lambda a: a.ravel()[1:161].reshape(5, 32),
        lambda a: a[:, ::2],
    ],
)
def test_out_may_be_contiguous_unaligned_or_strided(w, view):
    expected = np.full((5, 64), 7, np.float32)
    out = ForeignArray(expected.copy(), view)
    assert nq.dequantize(w, out=out) is out
    nq.dequantize(w, out=view(expected))
    np.testing.assert_array_equal(view(expected), nq.dequantize(w.to_device("cpu")))
    np.testing.assert_array_equal(out.base.copy_to_host(), expected)


def test_invalid_operands_raise_specific_errors(w):
    x = ForeignArray(generate_normal(32))
    with pytest.raises(ValueError, match="x is on cuda:0 but the weight is on cpu"):
        x @ w.to_device("cpu").T
    with pytest.raises(ValueError, match="out is on cuda:0 but the weight is on cpu"):
        nq.dequantize(w.to_device("cpu"), out=ForeignArray(generate_normal(5, 32)))
    with pytest.raises(ValueError, match="a stream was given"):
        nq.matmul(generate_normal(32), w.to_device("cpu").T, stream=0)
    with pytest.raises(ValueError, match="read-only"):
        nq.matmul(x, w.T, out=ForeignArray(generate_normal(5), read_only=True))
    with pytest.raises(TypeError, match="stream must be"):
        nq.matmul(x, w.T, stream="default")
    x.__cuda_array_interface__["data"] = x.host.ctypes.data, False
    with pytest.raises(ValueError, match="not in a GPU's memory"):
        x @ w.T


def test_out_of_memory_raises_memory_error():
    oversized_array = ForeignArray(
        generate_normal(1, 32), lambda a: np.broadcast_to(a, (1 << 50, 32))
    )
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        nq.quantize(oversized_array, "q8_0")


def test_product_runs_on_a_second_gpu(w):
    try:
        second = w.to_device("cuda:1")
    except ValueError:
        pytest.skip("there is one GPU")
    x = generate_normal(32)
    y = second @ ForeignArray(x, device=1)
    assert y.device == second.device == "cuda:1"
    np.testing.assert_array_equal(y.copy_to_host(), w @ x)
    with pytest.raises(ValueError, match="x is on cuda:1 but the weight is on cuda:0"):
        w @ ForeignArray(x, device=1)


@simulator_only
def test_work_is_ordered_against_operand_streams_without_synchronizing(
    w, driver_calls, monkeypatch
):
    x = ForeignArray(generate_normal(32), stream=40)
    out = ForeignArray(generate_normal(5), stream=50)
    w @ x  # prepares the weight, on a private stream
    driver_calls.clear()
    assert (w @ x).__cuda_array_interface__["stream"] == 1
    assert driver_calls == [(40, 1), 1, 1, (1, 40)]
    driver_calls.clear()
    nq.matmul(w, x, out=out, stream=50)
    assert driver_calls == [(40, 50), 50, 50, (50, 40)]
    driver_calls.clear()
    monkeypatch.setattr(get_first_gpu().driver, "is_capturing", lambda stream: True)
    nq.matmul(w, x, out=out, stream=60)
    assert driver_calls == [60, 60]


@simulator_only
def test_temporary_memory_is_freed(w):
    from nq.cuda import simulator

    gc.collect()
    before = set(simulator._allocations)
    generate_normal(32) @ nq.quantize(nq.dequantize(w), "q8_0").T
    gc.collect()  # the simulator's threads have reference cycles
    workspaces = {memory.address for memory in get_first_gpu().workspaces.values()}
    assert set(simulator._allocations) - workspaces <= before


@simulator_only
def test_result_dropped_during_a_capture_is_freed_with_the_graph(w, monkeypatch):
    from nq.cuda import simulator

    gpu, x = get_first_gpu(), ForeignArray(generate_normal(32))
    monkeypatch.setattr(gpu, "graph_allocations", [])
    earlier_result = nq.matmul(w, x, stream=60)
    monkeypatch.setattr(gpu.driver, "is_capturing", lambda stream: stream == 60)
    captured = nq.matmul(w, x, stream=60)
    earlier_address, captured_address = earlier_result.address, captured.address
    del earlier_result, captured
    assert earlier_address in simulator._allocations
    assert captured_address not in simulator._allocations
    nq.matmul(w, x, out=ForeignArray(generate_normal(5)), stream=60)  # simulated graphs end at once
    assert earlier_address not in {
        allocation.memory.address for allocation in gpu.graph_allocations
    }


def test_out_may_overlap_int8_codes():
    from nq.cuda.elements import DeviceDenseMatrix

    host = nq.quantize(generate_normal(4, 32), nq.Int8())
    buffer = np.frombuffer(host.tobytes() * 4, np.int8).reshape(4, 4, 32)
    codes = ForeignArray(buffer, lambda array: array[3])
    out = as_dense(codes)
    out.address, out.dtype, out.strides = codes.base.address, np.dtype(np.float32), (128, 4)
    DeviceDenseMatrix(as_dense(codes), host.format).dequantize(out.shape, out.dtype, out, None)
    np.testing.assert_array_equal(out.copy_to_host(), nq.dequantize(host))


def test_only_freed_results_are_reused(w, monkeypatch):
    monkeypatch.setattr("nq.cuda.device.MAX_SPARE_COUNT", 32)
    monkeypatch.setattr(get_first_gpu(), "spare_addresses", {})
    x = generate_normal(3, 32)
    first, second = (w @ ForeignArray(row) for row in x[:2])
    address, expected = first.address, second.copy_to_host()
    del first
    third = w @ ForeignArray(x[2])
    assert third.address == address
    np.testing.assert_array_equal(third.copy_to_host(), w @ x[2])
    np.testing.assert_array_equal(second.copy_to_host(), expected)


@hardware_only
@pytest.mark.parametrize("library", ["cupy", "torch", "numba.cuda"])
def test_product_accepts_arrays_of_other_libraries(w, library):
    module, x = pytest.importorskip(library), generate_normal(3, 32)
    to_device, to_host = {
        "cupy": (lambda: module.asarray(x), lambda y: module.asarray(y).get()),
        "torch": (
            lambda: module.tensor(x).cuda(),
            lambda y: module.as_tensor(y, device="cuda").cpu(),
        ),
        "numba.cuda": (
            lambda: module.to_device(x),
            lambda y: module.as_cuda_array(y).copy_to_host(),
        ),
    }[library]
    np.testing.assert_array_equal(to_host(to_device() @ w.T), x @ w.T)


@hardware_only
def test_product_can_be_captured_in_a_graph(w):
    cupy = pytest.importorskip("cupy")
    x, out, stream = cupy.ones(32, "f4"), cupy.zeros(5, "f4"), cupy.cuda.Stream(non_blocking=True)
    nq.matmul(w, x, out=out)  # loads the kernels
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        nq.matmul(w, x, out=out, stream=stream.ptr)
        graph = stream.end_capture()
        x.set(generate_normal(32))
        graph.launch()
    stream.synchronize()
    np.testing.assert_array_equal(out.get(), w @ generate_normal(32))


@hardware_only
@pytest.mark.parametrize("uses_default_stream", [False, True])
def test_result_can_be_dropped_during_a_capture(w, uses_default_stream):
    cupy = pytest.importorskip("cupy")
    x, stream = cupy.asarray(generate_normal(32)), cupy.cuda.Stream(non_blocking=True)
    out = cupy.zeros(5, "f4")
    earlier_result = nq.matmul(w, x, stream=None if uses_default_stream else stream.ptr)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        del earlier_result
        nq.matmul(w, x, out=out, stream=stream.ptr)
        graph = stream.end_capture()
        graph.launch()
    stream.synchronize()
    np.testing.assert_array_equal(out.get(), w @ generate_normal(32))


@hardware_only
def test_concurrent_graphs_have_separate_workspaces():
    cupy = pytest.importorskip("cupy")
    w, gpu = nq.quantize(generate_normal(4096, 1024), "q8_0").to_device("cuda"), get_first_gpu()
    capturing, graphs = cupy.cuda.Stream(non_blocking=True), []
    for seed in range(4):
        x, out = cupy.asarray(generate_normal(16, 1024, seed=seed)), cupy.zeros((16, 4096), "f4")
        cupy.cuda.Device().synchronize()
        with capturing:  # the first capture is also the weight's first product
            capturing.begin_capture()
            for _ in range(50):
                nq.matmul(x, w.T, out=out, stream=capturing.ptr)
            graphs.append((capturing.end_capture(), cupy.cuda.Stream(non_blocking=True), x, out))
    for graph, stream, _, _ in graphs:
        graph.launch(stream)
    cupy.cuda.Device().synchronize()
    for _, _, x, out in graphs:
        np.testing.assert_array_equal(out.get(), x.get() @ w.T)

    del graph
    graphs.clear()
    gc.collect()
    cupy.cuda.Device().synchronize()
    time.sleep(0.2)  # the driver reports a graph's destruction on its own thread
    with capturing:
        capturing.begin_capture()
        nq.matmul(x, w.T, out=out, stream=capturing.ptr)
        capturing.end_capture()
    assert len(gpu.graph_allocations) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_arrays_work_as_input_and_output(w, dtype):
    x = ForeignArray(generate_normal(32, 3).astype(dtype), np.transpose)
    exported = DlpackArray(as_dense(x))
    np.testing.assert_array_equal((exported @ w.T).copy_to_host(), x.host @ w.T)
    out = as_dense(ForeignArray(np.zeros((5, 32), dtype)))
    nq.dequantize(w, out=DlpackArray(out))
    np.testing.assert_array_equal(out.copy_to_host(), nq.dequantize(w.to_device("cpu"), dtype))


def test_dlpack_capsule_keeps_its_array_alive(w):
    result = nq.dequantize(w)
    reference, capsule = weakref.ref(result), result.__dlpack__()
    del result
    assert reference() is not None
    del capsule
    gc.collect()
    assert reference() is None
    with pytest.raises(BufferError, match="only without a copy"):
        nq.dequantize(w).__dlpack__(dl_device=(1, 0))


@hardware_only
@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_bfloat16_arrays_of_other_libraries_are_imported_and_exported(w, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, x = pytest.importorskip(library), generate_normal(3, 32).astype("bfloat16")
    is_torch = library == "torch"
    array = module.tensor(x.astype("f4")).cuda().bfloat16() if is_torch else module.asarray(x)
    for operand in (array, array, DlpackArray(array)):  # PyTorch's layout is cached after one call
        y = nq.matmul(operand, w.T)
        assert y.device == "cuda:0"
        np.testing.assert_array_equal(y.copy_to_host(), x @ w.T)
    decoded = module.from_dlpack(nq.dequantize(w, x.dtype))
    actual = decoded.float().cpu() if is_torch else decoded.astype("f4")
    np.testing.assert_array_equal(actual, nq.dequantize(w.to_device("cpu"), x.dtype).astype("f4"))


@hardware_only
def test_product_works_without_memory_pools(w, monkeypatch):
    expected, gpu = generate_normal(40, 32) @ w.T, get_first_gpu()
    gpu.workspaces.clear()
    monkeypatch.setattr(gpu.driver, "memory_pool", None)
    np.testing.assert_array_equal(
        (ForeignArray(generate_normal(40, 32)) @ w.T).copy_to_host(), expected
    )
    gpu.workspaces.clear()


def test_gpu_benchmark_reports_times_and_errors(monkeypatch):
    from nq.bench import gpu

    for name, value in {
        "WIDTH": 32,
        "STREAMED_BYTES": 360,
        "ROTATED_BYTES": 0,
        "BATCH_SIZES": (8,),
        "CALLS_PER_BATCH": 1,
    }.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr("nq.bench.timing.ROUND_COUNT", 1)
    tables = gpu.build_tables([nq.formats["q4_0"]])
    results = {name: rows["q4_0"]() for name, (_, rows) in tables.items() if "q4_0" in rows}
    assert results["dequantize"].errors["nq"] < 1e-3
    assert results["stream"].seconds.keys() >= {"nq", "copying"}
    assert results["batch8"].errors["nq"] < 0.02


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_layers_match_the_cpu(format, tmp_path):
    def convert_layer(layer):
        return layer.quantize(format) if format else layer

    x, indices = generate_normal(2, 32), np.array([[1], [0]])
    for host, inputs in (
        (convert_layer(nq.Linear(generate_normal(3, 32), generate_normal(3))), (x,)),
        (convert_layer(nq.Linear(generate_normal(2, 3, 32), generate_normal(2, 3))), (x, indices)),
        (
            convert_layer(nq.Embedding(generate_normal(3, 32).astype("f2"), generate_normal(32))),
            (indices,),
        ),
    ):
        layer = pickle.loads(pickle.dumps(host.to_device("cuda")))
        options = {"act": "float32"} if isinstance(host, nq.Linear) else {}
        assert layer.device == layer.add_delta(np.zeros(layer.shape)).device == "cuda:0"
        np.testing.assert_allclose(
            layer(*map(ForeignArray, inputs), **options).copy_to_host(),
            host(*inputs, **options),
            atol=1e-8,
        )
    np.testing.assert_array_equal(layer(indices), host(indices))
    nq.save(tmp_path / "a.gguf", layer.tensors())
    assert nq.load(tmp_path / "a.gguf")["weight"].tobytes() == host.weight.tobytes()


def test_lazy_values_move_between_devices():
    weight = generate_normal(3, 32)
    moved = nq.dequantize(nq.quantize(nq.lazy(weight).to_device("cuda"), "q8_0"))[1:]
    assert moved.device == moved.result().device == "cuda:0"
    np.testing.assert_array_equal(
        moved.to_device("cpu").result(), nq.dequantize(nq.quantize(weight, "q8_0"))[1:]
    )
