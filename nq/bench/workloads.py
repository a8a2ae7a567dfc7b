"""Benchmarks of layers, repacking and scheduling around the kernels, each against a baseline."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

import nq
from nq.bench import data
from nq.bench.timing import Cases, Result, time_interleaved

WIDTH = 4096
Q4_K = nq.formats["q4_k"]


def _time_against_baseline(call: Callable[[], object], baseline: Callable[[], object]) -> Result:
    return Result("calls/s", 1, time_interleaved(nq=[call], baseline=[baseline]))


def measure_first_product() -> Result:
    encoded = data.generate_qarray(Q4_K, WIDTH, WIDTH).tobytes()
    x = data.generate_activations(1, WIDTH)
    source = np.frombuffer(encoded, np.uint8)
    return _time_against_baseline(
        lambda: x @ nq.QArray.frombuffer(encoded, Q4_K, (WIDTH, WIDTH)).T, source.copy
    )


def measure_layer_call() -> Result:
    w, x = data.generate_qarray(nq.formats["q4_0"], 576, 576), data.generate_activations(1, 576)
    layer = nq.Linear(w, x[0])
    return _time_against_baseline(lambda: layer(x), lambda: x @ w.T)


def measure_background_quantization() -> Result:
    weight = data.generate_weights(1536, 576)
    layers = {str(index): nq.Linear(weight) for index in range(100)}
    imatrices = dict.fromkeys(layers, data.generate_imatrix(576))
    return _time_against_baseline(
        lambda: nq.quantize_layers(layers, "q4_0", imatrix=imatrices).result(),
        lambda: {name: layer.quantize("q4_0", imatrices[name]) for name, layer in layers.items()},
    )


def measure_embedding_lookup(id_count: int) -> Result:
    w = data.generate_qarray(Q4_K, 32768, 2048)
    ids = np.random.default_rng(0).integers(0, 32768, id_count)
    table, dense = nq.Embedding(w), nq.dequantize(w)
    w @ dense[0]  # repacks `w` into panels, as a tied output head would
    return _time_against_baseline(lambda: table(ids), lambda: dense[ids])


def measure_bfloat16_input() -> Result:
    weight, imatrix = data.generate_weights(1024, WIDTH), data.generate_imatrix(WIDTH)
    bfloat16_weight = weight.astype(ml_dtypes.bfloat16)
    return _time_against_baseline(
        lambda: nq.quantize(bfloat16_weight, Q4_K, imatrix),
        lambda: nq.quantize(weight, Q4_K, imatrix),
    )


def measure_against_q8_0(token_count: int, scheme: nq.Int8 | None) -> Result:
    w = data.generate_qarray(nq.formats["q8_0"], WIDTH, WIDTH)
    x = data.generate_activations(token_count, WIDTH)
    other = nq.quantize(w, scheme) if scheme else w
    return _time_against_baseline(
        lambda: nq.matmul(x, other.T, act="int8" if scheme else "float32"), lambda: x @ w.T
    )


def measure_alternating_with_blas() -> Result:
    w, x = data.generate_qarray(Q4_K, WIDTH, WIDTH), data.generate_activations(8, WIDTH)
    square = data.generate_weights(256, 256)
    separate_seconds = time_interleaved(nq=[lambda: x @ w.T])["nq"]
    separate_seconds += time_interleaved(blas=[lambda: square @ square])["blas"]
    seconds = time_interleaved(nq=[lambda: (x @ w.T, square @ square)])
    return Result("calls/s", 1, seconds | {"baseline": separate_seconds})


WORKLOADS: Cases = {
    "first product / copying the bytes": measure_first_product,
    "Linear with a bias / x @ w.T, 576": measure_layer_call,
    "100 background layers / a loop": measure_background_quantization,
    "Embedding, 1 id / float32 indexing": lambda: measure_embedding_lookup(1),
    "Embedding, 512 ids / float32 indexing": lambda: measure_embedding_lookup(512),
    "quantize bfloat16 / float32": measure_bfloat16_input,
    "act=float32 / int8, batch 1": lambda: measure_against_q8_0(1, None),
    "act=float32 / int8, batch 512": lambda: measure_against_q8_0(512, None),
    "Int8 / Q8_0, batch 1": lambda: measure_against_q8_0(1, nq.Int8()),
    "Int8 / Q8_0, batch 512": lambda: measure_against_q8_0(512, nq.Int8()),
    "alternating with BLAS / apart": measure_alternating_with_blas,
}
