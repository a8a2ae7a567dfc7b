"""ctypes bindings to ggml's CPU kernels, which are the reference for bytes, error and speed.

The shared libraries are those that `llama-cpp-python` compiles for the host at installation.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nq.blocks.format import Format
from nq.core.optional_dependencies import make_missing_extra_error

_spec = importlib.util.find_spec("llama_cpp")
if _spec is None or _spec.origin is None:
    raise make_missing_extra_error("llama_cpp", "ggml")
_base, _cpu = (
    ctypes.CDLL(str(min(Path(_spec.origin).parent.glob(f"lib/*ggml-{name}.*"))), ctypes.RTLD_GLOBAL)
    for name in ("base", "cpu")
)
PTR, I32, I64, SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_size_t
F32_ID, I32_ID = 0, 26


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", SIZE), ("mem_buffer", PTR), ("no_alloc", ctypes.c_bool))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p), ("block", I64), ("interleave", I64), ("size", SIZE),
        ("is_quantized", ctypes.c_bool), ("to_float", ctypes.CFUNCTYPE(None, PTR, PTR, I64)),
    )  # fmt: skip


class _TensorHeader(ctypes.Structure):
    """`ggml_tensor` up to `extra`, which is non-null if ggml repacks the tensor."""

    _fields_ = (
        ("type", I32), ("buffer", PTR), ("ne", I64 * 4), ("nb", SIZE * 4), ("op", I32),
        ("op_params", I32 * 16), ("flags", I32), ("src", PTR * 10), ("view_src", PTR),
        ("view_offs", SIZE), ("data", PTR), ("name", ctypes.c_char * 64), ("extra", PTR),
    )  # fmt: skip


def _bind_function(library: ctypes.CDLL, name: str, return_type: Any, *argument_types: Any) -> Any:
    function = getattr(library, name)
    function.restype, function.argtypes = return_type, argument_types
    return function


_get_type_traits = _bind_function(_base, "ggml_get_type_traits", ctypes.POINTER(_TypeTraits), I32)
_quantize_chunk = _bind_function(
    _base, "ggml_quantize_chunk", SIZE, I32, PTR, PTR, I64, I64, I64, PTR
)
_requires_imatrix = _bind_function(_base, "ggml_quantize_requires_imatrix", ctypes.c_bool, I32)
_create_context = _bind_function(_base, "ggml_init", PTR, _InitParams)
_free_context = _bind_function(_base, "ggml_free", None, PTR)
_new_tensor = _bind_function(_base, "ggml_new_tensor", PTR, PTR, I32, I32, PTR)
_mul_mat = _bind_function(_base, "ggml_mul_mat", PTR, PTR, PTR, PTR)
_mul_mat_id = _bind_function(_base, "ggml_mul_mat_id", PTR, PTR, PTR, PTR, PTR)
_new_graph = _bind_function(_base, "ggml_new_graph", PTR, PTR)
_build_graph = _bind_function(_base, "ggml_build_forward_expand", None, PTR, PTR)
_allocate_tensors = _bind_function(_base, "ggml_backend_alloc_ctx_tensors_from_buft", PTR, PTR, PTR)
_free_buffer = _bind_function(_base, "ggml_backend_buffer_free", None, PTR)
_set_tensor_data = _bind_function(_base, "ggml_backend_tensor_set", None, PTR, PTR, SIZE, SIZE)
_get_tensor_data = _bind_function(_base, "ggml_backend_tensor_get", None, PTR, PTR, SIZE, SIZE)
_compute_graph = _bind_function(_base, "ggml_backend_graph_compute", I32, PTR, PTR)
_set_thread_count = _bind_function(_cpu, "ggml_backend_cpu_set_n_threads", None, PTR, I32)
_discard_log = ctypes.CFUNCTYPE(None, I32, PTR, PTR)(lambda level, text, user: None)
_bind_function(_base, "ggml_log_set", None, PTR, PTR)(_discard_log, None)
_DEFAULT_BUFFER_TYPE = _bind_function(_base, "ggml_backend_cpu_buffer_type", PTR)()
_REPACK_BUFFER_TYPE = _bind_function(_cpu, "_Z35ggml_backend_cpu_repack_buffer_typev", PTR)()
_BACKEND = _bind_function(_cpu, "ggml_backend_cpu_init", PTR)()
_get_executor = cache(ThreadPoolExecutor)


def _process_rows_in_parallel(
    process_rows: Callable[[int, int], None], row_count: int, thread_count: int
) -> None:
    boundaries = np.linspace(0, row_count, thread_count + 1).astype(int).tolist()
    futures = [
        _get_executor(thread_count).submit(process_rows, *pair)
        for pair in itertools.pairwise(boundaries[1:])
    ]
    process_rows(*boundaries[:2])
    for future in futures:
        future.result()


def quantize(
    weight: np.ndarray, format: Format, imatrix: np.ndarray | None = None, thread_count: int = 1
) -> np.ndarray:
    """Encode `weight` as llama-quantize does, into uint8 of shape (rows, bytes per row).

    If `format` requires an imatrix and none is given, all columns have equal weight.
    """
    weight = np.ascontiguousarray(weight, np.float32)
    row_count, column_count = weight.shape
    if imatrix is None and _requires_imatrix(format.ggml_id):
        imatrix = np.ones(column_count)
    imatrix = None if imatrix is None else np.ascontiguousarray(imatrix, np.float32)
    imatrix_address = None if imatrix is None else imatrix.ctypes.data
    out = np.empty((row_count, column_count // format.block_size * format.block_bytes), np.uint8)

    def encode_rows(start: int, stop: int) -> None:
        pointers = weight.ctypes.data, out.ctypes.data
        offset, shape = start * column_count, (stop - start, column_count)
        _quantize_chunk(format.ggml_id, *pointers, offset, *shape, imatrix_address)

    _process_rows_in_parallel(encode_rows, row_count, thread_count)
    return out


def dequantize(
    blocks: np.ndarray, format: Format, out: np.ndarray | None = None, thread_count: int = 1
) -> np.ndarray:
    """Decode uint8 `blocks` of shape (rows, bytes per row) to float32 (rows, columns)."""
    column_count = blocks.shape[1] // format.block_bytes * format.block_size
    result = np.empty((len(blocks), column_count), np.float32) if out is None else out
    to_float = _get_type_traits(format.ggml_id).contents.to_float

    def decode_rows(start: int, stop: int) -> None:
        to_float(
            blocks[start:].ctypes.data, result[start:].ctypes.data, (stop - start) * column_count
        )

    _process_rows_in_parallel(decode_rows, len(blocks), thread_count)
    return result


class Matmul:
    """A prebuilt ggml graph for `x @ weight.T`, or for `mul_mat_id` if `indices` is given.

    With `repack` it uses ggml's interleaved kernels, and raises LookupError if the type has none.
    """

    def __init__(
        self,
        weight: np.ndarray,
        type_id: int,
        x: np.ndarray,
        thread_count: int,
        indices: np.ndarray | None,
        repack: bool,
    ) -> None:
        self._shape = *(x.shape[:1] if indices is None else indices.shape), weight.shape[-2]
        self._contexts = weight_context, graph_context = [
            _create_context(_InitParams(1 << 20, None, True)) for _ in range(2)
        ]
        matrix = _create_tensor(weight_context, type_id, (*weight.shape[:-1], x.shape[-1]))
        buffer_type = _REPACK_BUFFER_TYPE if repack else _DEFAULT_BUFFER_TYPE
        self._buffers = [_allocate_tensors(weight_context, buffer_type)]
        if repack and not _TensorHeader.from_address(matrix).extra:
            raise LookupError(f"ggml does not repack type {type_id} on this processor")
        _fill_tensor(matrix, weight)
        inputs = {_create_tensor(graph_context, F32_ID, x.shape): x.astype(np.float32)}
        if indices is not None:
            inputs[_create_tensor(graph_context, I32_ID, indices.shape)] = indices.astype(np.int32)
        self._out = (_mul_mat if indices is None else _mul_mat_id)(graph_context, matrix, *inputs)
        self._graph = _new_graph(graph_context)
        _build_graph(self._graph, self._out)
        self._buffers.append(_allocate_tensors(graph_context, _DEFAULT_BUFFER_TYPE))
        for tensor, values in inputs.items():
            _fill_tensor(tensor, values)
        _set_thread_count(_BACKEND, thread_count)

    def run(self) -> None:
        if _compute_graph(_BACKEND, self._graph):
            raise RuntimeError("ggml failed to compute the graph")

    def compute_output(self) -> np.ndarray:
        self.run()
        out = np.empty(self._shape, np.float32)
        _get_tensor_data(self._out, out.ctypes.data, 0, out.nbytes)
        return out

    def __del__(self) -> None:
        for buffer in self._buffers:
            _free_buffer(buffer)
        for context in self._contexts:
            _free_context(context)


def create_matmuls(
    weight: np.ndarray,
    type_id: int,
    x: np.ndarray,
    thread_count: int,
    indices: np.ndarray | None = None,
) -> list[Matmul]:
    """Create the default graph and, if supported, the repacked one. Either may be faster."""
    matmuls = [Matmul(weight, type_id, x, thread_count, indices, repack=False)]
    with contextlib.suppress(LookupError):
        matmuls.append(Matmul(weight, type_id, x, thread_count, indices, repack=True))
    return matmuls


def _create_tensor(context: int, type_id: int, shape: tuple[int, ...]) -> int:
    return _new_tensor(context, type_id, len(shape), (I64 * len(shape))(*reversed(shape)))


def _fill_tensor(tensor: int, values: np.ndarray) -> None:
    values = np.ascontiguousarray(values)
    _set_tensor_data(tensor, values.ctypes.data, 0, values.nbytes)
