"""Compares sharded and unsharded layers. test_layers.py runs this on two MPI ranks."""

import numpy as np
import pytest
from mpi4py import MPI

import nq
from nq.bench import data
from tests.support import generate_normal

comm, x = MPI.COMM_WORLD, generate_normal(3, 128)
linear, experts = (
    nq.Linear(generate_normal(6, 128), generate_normal(6, scale=1)),
    nq.Linear(generate_normal(2, 6, 128), generate_normal(2, 6, scale=1)),
)
for layer, indices in (
    (linear, None),
    (linear.quantize("q4_0", data.generate_imatrix(128)), None),
    (experts.quantize("q8_0"), [[1], [0], [1]]),
    (
        experts.quantize("q8_0").add_delta(generate_normal(2, 6, 128, seed=1, scale=1e-4)),
        [[1], [0], [1]],
    ),
):
    expected, row_shard = layer(x, indices), layer.shard(comm, "row")
    column_outputs = comm.allgather(layer.shard(comm, "column")(x, indices))
    local_x = x[:, 64 * comm.rank :][:, :64]
    for y in (
        np.concatenate(column_outputs, -1),
        row_shard(x, indices),
        row_shard(local_x, indices),
        layer.shard(comm, "replicated")(x, indices),
    ):
        np.testing.assert_allclose(y, expected, atol=1e-6)
    merged = row_shard.add_delta(np.zeros(row_shard.shape)).quantize("q8_0")
    assert (row_shard.shape[-1], merged.distributed) == (64, "row")
    np.testing.assert_allclose(merged(x, indices), expected, atol=3e-3)
with pytest.raises(ValueError, match="96 is not a multiple of 64"):
    nq.Linear(nq.quantize(generate_normal(2, 96), "q8_0")).shard(comm, "row")
print("passed")
