"""Inputs and helpers shared by the tests."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np

import nq
from nq.blocks.fields import Half, PowerOfTwo, Single

ROOT = Path(__file__).parents[1]
ACTIVATION_FORMATS = ("q8_1", "q8_k")  # ggml neither decodes nor multiplies these as weights
DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
WEIGHT_CONVERTERS = {  # from float32 to each storage type of a weight
    "float32": lambda w: w,
    "bfloat16": lambda w: w.astype("bfloat16"),
    "q4_0": lambda w: nq.quantize(w, "q4_0"),
    "int8": lambda w: nq.quantize(w, nq.Int8()),
}


def generate_normal(*shape, seed=0, scale=0.02):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def set_field(blocks, field, codes):
    """Return a copy of `blocks`, of shape (..., block bytes), with `field` set to `codes`."""
    bits = np.unpackbits(blocks, axis=-1, bitorder="little")
    bits[..., field.bits] = np.asarray(codes, np.int64)[..., None] >> np.arange(field.width) & 1
    return np.packbits(bits, axis=-1, bitorder="little")


def generate_random_blocks(format, row_count, column_count, seed=0):
    """Return random encoded rows with finite scales, including negative, subnormal and zero."""
    rng = np.random.default_rng(seed)
    shape = row_count, column_count // format.block_size
    blocks = rng.integers(0, 256, (*shape, format.block_bytes), np.uint8)
    for field in format.fields:
        size = (*shape, field.count)
        values = rng.standard_normal(size) * 10.0 ** rng.integers(-8, 0, size)
        if isinstance(field, Half):
            blocks = set_field(blocks, field, values.astype(np.float16).view(np.uint16))
        elif isinstance(field, Single):
            blocks = set_field(blocks, field, values.astype(np.float32).view(np.uint32))
        elif isinstance(field, PowerOfTwo):
            blocks = set_field(blocks, field, rng.integers(90, 140, size))
    return blocks.reshape(row_count, shape[1] * format.block_bytes)


def generate_random_qarray(format, row_count, column_count, seed=0):
    return nq.QArray.frombuffer(
        generate_random_blocks(format, row_count, column_count, seed),
        format,
        (row_count, column_count),
    )


def fake_quantize(weight, format, imatrix=None):
    return nq.dequantize(nq.quantize(weight, format, imatrix))


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    unsigned = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def measure_peak_memory(call):
    """Return the peak bytes that `call` allocates, after a warm-up call that compiles."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_python(*arguments, cwd=ROOT, **environment):
    """Run Python in a subprocess, assert that it succeeds, and return its standard output."""
    command = [sys.executable, *arguments]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


def run_script(script, **options):
    return run_python("-c", textwrap.dedent(script), **options)
