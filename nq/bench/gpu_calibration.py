"""GPU benchmark cases for `Covariance.update` and error feedback, compared with nq's CPU path."""

from __future__ import annotations

from functools import partial

import numpy as np

import nq
from nq.bench import data
from nq.bench.gpu import copy_to_gpu
from nq.bench.timing import Cases, Result, time_interleaved

WIDTH = 4096  # also the number of rows of weights and of activations
CHECKED_ROW_COUNT = 64  # rows of each result that are compared with float64


def measure_update() -> Result:
    x = data.generate_activations(WIDTH, WIDTH)
    inputs = {"nq": copy_to_gpu(x), "CPU": x}
    expected = x[:, :CHECKED_ROW_COUNT].T.astype(np.float64) @ x
    calls = {name: partial(nq.Covariance(WIDTH).update, rows) for name, rows in inputs.items()}
    errors = {
        name: data.compute_relative_error(call().sums[:CHECKED_ROW_COUNT], expected)
        for name, call in calls.items()
    }
    seconds = time_interleaved(**{name: [call] for name, call in calls.items()})
    return Result("k tokens/s", WIDTH / 1e3, seconds, errors)


def measure_feedback(format: nq.Format) -> Result:
    """Each call includes the factorization. Errors are those of the layer's output."""
    weight, x = data.generate_weights(WIDTH, WIDTH), data.generate_activations(WIDTH, WIDTH)
    x += np.roll(x, 1, axis=1)  # correlate the columns
    inputs = {"nq": (copy_to_gpu(weight), copy_to_gpu(x)), "CPU": (weight, x)}
    calls = {
        name: partial(nq.quantize, source, format, covariance=nq.Covariance(WIDTH).update(rows))
        for name, (source, rows) in inputs.items()
    }
    expected = weight[:CHECKED_ROW_COUNT].astype(np.float64) @ x.T
    errors = {
        name: data.compute_relative_error(
            nq.dequantize(call()[:CHECKED_ROW_COUNT].to_device("cpu"), np.float64) @ x.T, expected
        )
        for name, call in calls.items()
    }
    seconds = time_interleaved(**{name: [call] for name, call in calls.items()})
    return Result("M weights/s", weight.size / 1e6, seconds, errors)


def build_tables(formats: list[nq.Format]) -> dict[str, tuple[str, Cases]]:
    return {
        "covariance": (f"Covariance.update, {WIDTH} x {WIDTH}", {"float32": measure_update}),
        "feedback": (
            f"Quantize with error feedback, {WIDTH} x {WIDTH}",
            {format.name: partial(measure_feedback, format) for format in formats},
        ),
    }
