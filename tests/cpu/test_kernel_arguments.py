"""`pool.run` passes each argument with its value, or raises before any task runs."""

import numpy as np
import pytest

from nq.cpu.jit import kernel
from nq.cpu.pool import pool
from nq.cpu.synchronization import store_release

INITIAL_VALUE = 77


@kernel
def compile_store_argument():
    def store_argument(task_index, _, value, out):
        store_release(out, value)

    return store_argument


@pytest.fixture
def out():
    return np.full(1, INITIAL_VALUE, np.int64)


@pytest.mark.parametrize(
    "value", [0, -1, 2**63 - 1, -(2**63), True, False, np.int32(-1), np.uint8(200), np.int64(-5)]
)
def test_integer_argument_keeps_its_value(value, out):
    pool.run(compile_store_argument(), 1, value, out)
    assert out[0] == int(value)


@pytest.mark.parametrize("array_type", [np.ndarray, np.memmap])
def test_array_argument_is_passed_as_its_address(array_type, out):
    array = np.frombuffer(bytes(16), np.float16)[3:].view(array_type)
    pool.run(compile_store_argument(), 1, array, out)
    assert out[0] == array.ctypes.data


@pytest.mark.parametrize("value", [1.0, np.float32(1), None, "1", bytes(8), [1], (1,)])
def test_argument_of_another_type_raises_type_error(value, out):
    with pytest.raises(TypeError, match="integer"):
        pool.run(compile_store_argument(), 1, value, out)
    assert out[0] == INITIAL_VALUE


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, np.uint64(2**63)])
def test_integer_outside_int64_raises_overflow_error(value, out):
    with pytest.raises(OverflowError):
        pool.run(compile_store_argument(), 1, value, out)
    assert out[0] == INITIAL_VALUE


@pytest.mark.parametrize("argument_count", [0, 1, 3, 15])
def test_wrong_argument_count_raises_type_error(argument_count, out):
    with pytest.raises(TypeError, match=rf"\('value', 'out'\); got {argument_count} arguments"):
        pool.run(compile_store_argument(), 1, *[out] * argument_count)
    assert out[0] == INITIAL_VALUE


def test_invalid_task_or_task_count_raises_type_error(out):
    with pytest.raises(TypeError, match="address of a compiled kernel"):
        pool.run(compile_store_argument, 1, 1, out)
    with pytest.raises(TypeError, match="integer"):
        pool.run(compile_store_argument(), 1.5, 1, out)
    assert out[0] == INITIAL_VALUE
