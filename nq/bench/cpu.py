"""CPU benchmark cases. Each times nq through its public API and checks the timed result."""

from __future__ import annotations

import importlib.util
import itertools
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import nq
from nq.bench import data
from nq.bench.limits import make_dot_loop, make_read_loop, make_write_loop
from nq.bench.timing import Cases, Result, time_interleaved
from nq.bench.workloads import WORKLOADS

ggml: Any = importlib.util.find_spec("llama_cpp") and importlib.import_module("nq.bench.ggml")
WIDTH = 4096
STREAMED_BYTES = 320 << 20
SHAPES = (1536, 576), (2048, 8192), (4096, 14336), (150_000, 1024), (1003, 2816), (40, 4096)
DENSE_ROW_COUNTS = 1024, 4096, 32768  # smaller than, equal to and larger than the cache
DENSE_TYPES = {"f16": (np.float16, 1), "bf16": (ml_dtypes.bfloat16, 30)}  # dtype and ggml type id


def _is_supported_by_ggml(format: nq.Format) -> bool:
    # ggml uses q8_1 and q8_k only for activations.
    return bool(ggml) and format.name not in ("q8_1", "q8_k")


def _create_ggml_matmuls(
    w: nq.QArray, x: np.ndarray, indices: np.ndarray | None = None
) -> list[Any]:
    assert isinstance(w.format, nq.Format)
    if not _is_supported_by_ggml(w.format):
        return []
    return ggml.create_matmuls(
        data.get_block_bytes(w), w.format.ggml_id, x, nq.get_num_threads(), indices
    )


def _compute_errors(
    actual: np.ndarray, graphs: list[Any], reference: np.ndarray
) -> dict[str, float]:
    outputs = {"nq": actual} | ({"ggml": graphs[0].compute_output()} if graphs else {})
    return {
        name: data.compute_relative_error(values, reference) for name, values in outputs.items()
    }


def measure_quantize(format: nq.Format, use_imatrix: bool) -> Result:
    weight = data.generate_weights(1024, WIDTH)
    imatrix = data.generate_imatrix(WIDTH) if use_imatrix else None
    encoded: dict[str, Any] = {}

    def quantize_with_ggml() -> None:
        encoded["ggml"] = ggml.quantize(weight, format, imatrix, nq.get_num_threads())

    quantize_with_nq = partial(nq.quantize, weight, format, imatrix)
    seconds = time_interleaved(
        nq=[quantize_with_nq], ggml=[quantize_with_ggml] if _is_supported_by_ggml(format) else []
    )
    decoded = {"nq": nq.dequantize(quantize_with_nq())}
    decoded |= {name: ggml.dequantize(blocks, format) for name, blocks in encoded.items()}
    errors = {name: data.compute_relative_error(decoded[name], weight, imatrix) for name in decoded}
    return Result("M weights/s", weight.size / 1e6, seconds, errors)


def measure_dequantize(format: nq.Format) -> Result:
    w = data.generate_qarray(format, WIDTH, WIDTH)
    nq_output, ggml_output = (np.empty(w.shape, np.float32) for _ in range(2))
    ggml_arguments = data.get_block_bytes(w), format, ggml_output, nq.get_num_threads()
    ggml_calls = (
        [partial(ggml.dequantize, *ggml_arguments)] if _is_supported_by_ggml(format) else []
    )
    seconds = time_interleaved(
        nq=[lambda: nq.dequantize(w, out=nq_output)],
        ggml=ggml_calls,
        writing=[make_write_loop(nq_output.nbytes)],
    )
    if ggml_calls and not np.array_equal(nq_output, ggml_output):
        raise AssertionError(f"{format.name} decodes differently from ggml")
    return Result("M weights/s", w.size / 1e6, seconds)


def measure_matmul(
    format: nq.Format, token_count: int, row_count: int = WIDTH, column_count: int = WIDTH
) -> Result:
    w = data.generate_qarray(format, row_count, column_count)
    x = data.generate_activations(token_count, column_count)
    graphs = _create_ggml_matmuls(w, x)
    seconds = time_interleaved(nq=[lambda: x @ w.T], ggml=[graph.run for graph in graphs])
    errors = _compute_errors(x @ w.T, graphs, data.compute_reference_product(format, row_count, x))
    return Result("GOP/s", 2e-9 * token_count * w.size, seconds, errors)


def measure_single_threaded(format: nq.Format, token_count: int) -> Result:
    thread_count = nq.get_num_threads()
    nq.set_num_threads(1)
    try:
        return measure_matmul(format, token_count)
    finally:
        nq.set_num_threads(thread_count)


def measure_against_numpy(token_count: int) -> Result:
    w = data.generate_qarray(nq.formats["q4_k"], WIDTH, WIDTH)
    x = data.generate_activations(token_count, WIDTH)
    dense = nq.dequantize(w)
    seconds = time_interleaved(nq=[lambda: x @ w.T]) | time_interleaved(NumPy=[lambda: x @ dense.T])
    errors = _compute_errors(x @ w.T, [], x @ dense.T)
    return Result("GOP/s", 2e-9 * token_count * w.size, seconds, errors)


def measure_streaming(format: nq.Format) -> Result:
    row_count = int(STREAMED_BYTES * 8 / format.bits_per_weight / WIDTH) // 64 * 64
    w, x = data.generate_qarray(format, row_count, WIDTH), data.generate_activations(1, WIDTH)
    graphs = _create_ggml_matmuls(w, x)
    errors = _compute_errors(x @ w.T, graphs, data.compute_reference_product(format, row_count, x))
    ggml_calls = [graph.run for graph in graphs]
    seconds = time_interleaved(
        nq=[lambda: x @ w.T], ggml=ggml_calls, reading=[make_read_loop(w.nbytes)]
    )
    return Result("GB/s", w.nbytes / 1e9, seconds, errors)


def measure_dense_matmul(name: str, row_count: int, token_count: int) -> Result:
    dtype, type_id = DENSE_TYPES[name]
    distinct = data.generate_weights(data.DISTINCT_ROW_COUNT, WIDTH).astype(dtype)
    x = data.generate_activations(token_count, WIDTH)
    weight = np.resize(distinct, (row_count, WIDTH))
    graphs = ggml.create_matmuls(weight, type_id, x, nq.get_num_threads()) if ggml else []
    seconds = time_interleaved(
        nq=[lambda: nq.matmul(x, weight.T)], ggml=[graph.run for graph in graphs]
    )
    reference = (x @ distinct.astype(np.float64).T)[:, np.arange(row_count) % len(distinct)]
    errors = _compute_errors(nq.matmul(x, weight.T), graphs, reference)
    return Result("GOP/s", 2e-9 * token_count * weight.size, seconds, errors)


def measure_gather_matmul(format: nq.Format, token_count: int) -> Result:
    expert_count, row_count, column_count, k = 64, 768, 2048, 8
    w = data.generate_qarray(format, expert_count * row_count, column_count)
    w = w.reshape(expert_count, row_count, column_count)
    x = data.generate_activations(token_count, column_count)[:, None]
    indices = np.random.default_rng(0).random((token_count, expert_count)).argsort()[:, :k]
    graphs = _create_ggml_matmuls(w, x, indices)
    run_gather_matmul = partial(nq.gather_matmul, x, w, indices)
    seconds = time_interleaved(nq=[run_gather_matmul], ggml=[graph.run for graph in graphs])
    all_outputs = data.compute_reference_product(format, expert_count * row_count, x[:, 0])
    all_outputs = all_outputs.reshape(token_count, expert_count, row_count)
    reference = np.take_along_axis(all_outputs, indices[..., None], 1)
    errors = _compute_errors(run_gather_matmul(), graphs, reference)
    return Result("GOP/s", 2e-9 * indices.size * row_count * column_count, seconds, errors)


def measure_imatrix_update(token_count: int, column_count: int) -> Result:
    x, stats = data.generate_activations(token_count, column_count), nq.Imatrix(column_count)
    seconds = time_interleaved(
        nq=[lambda: stats.update(x)], NumPy=[lambda: np.einsum("ij,ij->j", x, x)]
    )
    errors = _compute_errors(stats.values(), [], np.square(x, dtype=np.float64).mean(0))
    return Result("M values/s", x.size / 1e6, seconds, errors)


def measure_hardware_limit(name: str) -> Result:
    read_sizes = {"reading cache, GB/s": 8 << 20, "reading RAM, GB/s": STREAMED_BYTES}
    size = read_sizes.get(name)
    work, call = (size, make_read_loop(size)) if size else make_dot_loop()
    return Result("G/s", work / 1e9, time_interleaved(nq=[call]))


def build_tables(formats: list[nq.Format]) -> dict[str, tuple[str, Cases]]:
    """Return each table's title and cases by name. A case runs only when it is called."""

    def make_format_cases(case: Any, *args: Any, width: int = WIDTH) -> Cases:
        return {f.name: partial(case, f, *args) for f in formats if width % f.block_size == 0}

    def make_cases(case: Any, *axes: Any) -> Cases:
        """Return one case per element of the Cartesian product of `axes`."""
        combinations = itertools.product(*axes)
        return {
            ", ".join(str(getattr(x, "name", x)) for x in values): partial(case, *values)
            for values in combinations
        }

    common_formats = [format for format in formats if format.name in ("q4_0", "q4_k")]
    shape_cases: Cases = {}
    for row_count, column_count in SHAPES:
        compatible_formats = [
            format for format in common_formats if column_count % format.block_size == 0
        ]
        shape_cases |= make_cases(
            measure_matmul, compatible_formats[-1:], (1, 32), [row_count], [column_count]
        )
    limits = "reading cache, GB/s", "reading RAM, GB/s", "int8 products, GOP/s"
    return {
        "limits": ("The machine's limits", make_cases(measure_hardware_limit, limits)),
        "quantize": (
            "Quantize 1024 x 4096 with an imatrix",
            make_format_cases(measure_quantize, True),
        ),
        "unweighted": (
            "Quantize 1024 x 4096 with no imatrix",
            make_format_cases(measure_quantize, False),
        ),
        "dequantize": ("Dequantize 4096 x 4096 into out=", make_format_cases(measure_dequantize)),
        "matvec": ("Matvec, 4096 x 4096, in cache", make_format_cases(measure_matmul, 1)),
        "stream": ("Matvec, 320 MiB of weights, from RAM", make_format_cases(measure_streaming)),
        "batch8": ("Matmul, 4096 x 4096, batch 8", make_format_cases(measure_matmul, 8)),
        "batch512": ("Matmul, 4096 x 4096, batch 512", make_format_cases(measure_matmul, 512)),
        "batches": (
            "Matmul, 4096 x 4096, by batch",
            make_cases(measure_matmul, formats, (2, 3, 17, 32, 100, 2048)),
        ),
        "single": (
            "Matmul, 4096 x 4096, one thread, by batch",
            make_cases(measure_single_threaded, formats, (1, 8, 100)),
        ),
        "shapes": ("Matmul, by batch, rows and columns", shape_cases),
        "small": ("Matvec, 576 x 576", make_format_cases(measure_matmul, 1, 576, 576, width=576)),
        "gather": (
            "8 of 64 experts of 768 x 2048, by tokens",
            make_cases(measure_gather_matmul, common_formats, (1, 8, 512)),
        ),
        "dense": (
            "Dense, by rows of 4096 and batch",
            make_cases(measure_dense_matmul, DENSE_TYPES, DENSE_ROW_COUNTS, (1, 2, 8, 17, 100)),
        ),
        "imatrix": (
            "Imatrix.update, by shape",
            make_cases(measure_imatrix_update, (512, 4096), (576, 4096)),
        ),
        # Last, because BLAS worker threads keep spinning after a call.
        "workloads": ("Workloads / their baselines", WORKLOADS),
        "numpy": ("Q4_K beside float32, by batch", make_cases(measure_against_numpy, (1, 8, 512))),
    }
