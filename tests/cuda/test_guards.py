"""Detecting writes to a device array that a lazy value depends on."""

import numpy as np
import pytest

import nq
from tests.cuda.support import ForeignArray
from tests.support import generate_normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_write_to_lazy_source_on_device_is_detected(dtype):
    host = generate_normal(3, 64).astype(dtype)
    source = ForeignArray(host, lambda array: array[:, ::2])
    values = [nq.lazy(source).T, nq.lazy(source)[1:]]
    np.testing.assert_array_equal(nq.lazy(source)[1:].result().copy_to_host(), host[1:, ::2])
    host[2, 62] *= -1
    with source.base.open_blocking_queue() as queue:
        source.base.copy_from(queue, ForeignArray(host).base)
        queue.synchronize()
    for value in values:
        with pytest.raises(ValueError, match="was modified"):
            value.result()
