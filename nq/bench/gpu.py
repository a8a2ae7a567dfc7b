"""GPU benchmark cases, compared with copy bandwidth and, if it is installed, PyTorch's bfloat16."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

import nq
from nq.bench import data
from nq.bench.graphs import CALL_COUNT, get_first_gpu, measure_replay_time
from nq.bench.timing import Cases, Result, time_interleaved
from nq.core.devices import get_cuda_backend

WIDTH, STREAMED_BYTES = 8192, 512 << 20
ROTATED_BYTES = 160 << 20  # total size of a weight's copies, which must exceed the L2 cache
BATCH_SIZES = 1, 8, 16, 64, 512
CALLS_PER_BATCH = 20  # enqueued between synchronizations, like a model's layers


def copy_to_gpu(host: np.ndarray) -> Any:
    return get_cuda_backend().upload_array("cuda", host)


def allocate_array(shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    gpu = get_first_gpu()
    from nq.cuda.array import DeviceArray

    return DeviceArray.empty(gpu, shape, np.dtype(dtype))


def bind_call_batch(call: Callable[[], object]) -> Callable[[], None]:
    """Return a function that makes `CALLS_PER_BATCH` calls, and waits for the default stream."""
    gpu = get_first_gpu()
    from nq.cuda.device import Queue

    def run_batch() -> None:
        with Queue(gpu) as queue:
            for _ in range(CALLS_PER_BATCH):
                call()
            queue.synchronize()

    return run_batch


@cache
def measure_copy_bandwidth(size: int) -> float:
    """Return bytes per second, counting both reads and writes."""
    source, out = (allocate_array((size,), np.uint8) for _ in range(2))
    copy = partial(source.gpu.driver.copy_on_device, out.address, source.address, size)
    return 2 * size / measure_replay_time(lambda _, stream: copy(stream))


def _import_torch() -> Any:
    """Return `torch`, or None if it is not installed or finds no GPU."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


@cache
def measure_pytorch(row_count: int, column_count: int, token_count: int) -> dict[str, float]:
    if not (torch := _import_torch()):
        return {}
    create = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    weights = [create(row_count, column_count) for _ in range(3)]
    x, out = create(token_count, column_count), create(token_count, row_count)

    def run_product(index: int, stream: int) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            torch.matmul(x, weights[index % len(weights)].T, out=out)

    return {"PyTorch": measure_replay_time(run_product)}


@lru_cache(1)
def _quantize_sample(format: nq.Format, column_count: int) -> tuple[nq.QArray, np.ndarray]:
    sample = nq.quantize(data.generate_weights(data.DISTINCT_ROW_COUNT, column_count), format)
    return sample.to_device("cuda"), nq.dequantize(sample, np.float64)


def make_copies(format: nq.Format, row_count: int, column_count: int) -> list[nq.QArray]:
    """Return enough copies of a weight to exceed the L2 cache. Its rows repeat a small sample."""
    sample, row_indices = _quantize_sample(format, column_count)[0], np.arange(row_count)
    copies = [sample[row_indices % len(sample)]]
    extra_count = min(ROTATED_BYTES // copies[0].nbytes, CALL_COUNT - 1)
    return copies + [copies[0][row_indices[::-1]][row_indices[::-1]] for _ in range(extra_count)]


def measure_product(
    format: nq.Format, row_count: int, column_count: int, token_count: int
) -> tuple[float, float]:
    """Return the device time of `nq.matmul` in seconds, and its relative error."""
    weights = make_copies(format, row_count, column_count)
    host_x = data.generate_activations(token_count, column_count)
    x, out = copy_to_gpu(host_x), allocate_array((token_count, row_count))
    seconds = measure_replay_time(
        lambda i, stream: nq.matmul(x, weights[i % len(weights)].T, out=out, stream=stream)
    )
    expected = host_x @ _quantize_sample(format, column_count)[1].T
    expected = expected[:, np.arange(row_count) % expected.shape[1]]
    return seconds, data.compute_relative_error(out.copy_to_host(), expected)


def measure_matmul(format: nq.Format, token_count: int) -> Result:
    seconds, error = measure_product(format, WIDTH, WIDTH, token_count)
    times = {"nq": seconds, **measure_pytorch(WIDTH, WIDTH, token_count)}
    return Result("TFLOP/s", 2e-12 * WIDTH * WIDTH * token_count, times, {"nq": error})


def measure_matvec_bandwidth(format: nq.Format) -> Result:
    row_bytes = format.bits_per_weight * WIDTH / 8
    row_count = int(STREAMED_BYTES / row_bytes)
    seconds, error = measure_product(format, row_count, WIDTH, 1)
    size = row_count * row_bytes
    times = {"nq": seconds, "copying": size / measure_copy_bandwidth(STREAMED_BYTES)}
    return Result("GB/s of quantized weights", size / 1e9, times, {"nq": error})


def measure_dequantize(format: nq.Format) -> Result:
    weights, out = make_copies(format, WIDTH, WIDTH), allocate_array((WIDTH, WIDTH), np.float16)
    seconds = measure_replay_time(
        lambda i, stream: nq.dequantize(weights[i % len(weights)], out=out, stream=stream)
    )
    expected = _quantize_sample(format, WIDTH)[1][:WIDTH]
    error = data.compute_relative_error(out[: len(expected)].copy_to_host(), expected)
    size = weights[0].nbytes + 2 * out.size
    times = {"nq": seconds, "copying": size / measure_copy_bandwidth(STREAMED_BYTES)}
    return Result("GB/s read and written", size / 1e9, times, {"nq": error})


@lru_cache(1)
def _make_dense_weight(width: int) -> tuple[np.ndarray, Any]:
    return (host := data.generate_weights(width, width))[:64].copy(), copy_to_gpu(host)


def measure_quantize(format: nq.Format) -> Result:
    (first_rows, weight), imatrix = _make_dense_weight(WIDTH), data.generate_imatrix(WIDTH)
    seconds = time_interleaved(nq=[lambda: nq.quantize(weight, format, imatrix)])
    actual = nq.quantize(weight, format, imatrix)[: len(first_rows)]
    if actual.tobytes() != nq.quantize(first_rows, format, imatrix).tobytes():
        raise AssertionError(f"the GPU's {format.name} bytes differ from the CPU's")
    return Result("G weights/s", weight.size / 1e9, seconds)


def measure_calls(allocates: bool) -> Result:
    """Measure the host and driver overhead of a product whose kernel time is negligible."""
    w = nq.quantize(data.generate_weights(64, 256), "q4_k").to_device("cuda")
    x, out, peers = copy_to_gpu(data.generate_activations(1, 256)), allocate_array((1, 64)), {}
    if torch := _import_torch():
        x, out = (torch.as_tensor(array, device="cuda") for array in (x, out))
        dense, half_x = torch.as_tensor(nq.dequantize(w), device="cuda").bfloat16(), x.bfloat16()
        peers = {"PyTorch": [bind_call_batch(lambda: half_x @ dense.T)]}
    target = None if allocates else out
    return Result(
        "calls/s",
        CALLS_PER_BATCH,
        time_interleaved(nq=[bind_call_batch(lambda: nq.matmul(x, w.T, out=target))], **peers),
    )


def build_tables(formats: list[nq.Format]) -> dict[str, tuple[str, Cases]]:
    def list_cases(case: Callable[..., Result], *arguments: int) -> Cases:
        return {format.name: partial(case, format, *arguments) for format in formats}

    size = f"{WIDTH} x {WIDTH}"
    return {
        "stream": ("Matvec, 512 MiB of weights", list_cases(measure_matvec_bandwidth)),
        **{
            f"batch{n}": (f"Matmul, {size}, batch {n}", list_cases(measure_matmul, n))
            for n in BATCH_SIZES
        },
        "dequantize": (f"Dequantize to float16, {size}", list_cases(measure_dequantize)),
        "quantize": ("Quantize with an imatrix", list_cases(measure_quantize)),
        "calls": (
            "Small products",
            {"x @ w.T": partial(measure_calls, True), "out=": partial(measure_calls, False)},
        ),
    }
