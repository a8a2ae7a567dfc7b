"""The CPU's implementation of `nq.backend.CpuBackend`, through which higher packages use it."""

from __future__ import annotations

from nq.backend import CpuBackend
from nq.cpu.attention import KVCache
from nq.cpu.bias import add_rows
from nq.cpu.checksums import compute_checksums
from nq.cpu.cholesky import compute_upper_cholesky, solve_positive_definite
from nq.cpu.dense import multiply_dense
from nq.cpu.elementwise import convert_elements, find_extremes
from nq.cpu.factoring import compute_feedback
from nq.cpu.feedback import Feedback
from nq.cpu.gemm import add_outer_products, multiply_matrices
from nq.cpu.matmul import HostMatrix
from nq.cpu.pool import MAX_THREAD_COUNT, pool
from nq.cpu.rowwise import apply_rms_norm, apply_silu_gate
from nq.cpu.squares import add_squares


class _Backend:
    max_thread_count = MAX_THREAD_COUNT

    add_outer_products = staticmethod(add_outer_products)
    add_rows = staticmethod(add_rows)
    add_squares = staticmethod(add_squares)
    apply_rms_norm = staticmethod(apply_rms_norm)
    apply_silu_gate = staticmethod(apply_silu_gate)
    compute_checksums = staticmethod(compute_checksums)
    compute_feedback = staticmethod(compute_feedback)
    compute_upper_cholesky = staticmethod(compute_upper_cholesky)
    convert_elements = staticmethod(convert_elements)
    create_kv_cache = staticmethod(KVCache)
    find_extremes = staticmethod(find_extremes)
    multiply_dense = staticmethod(multiply_dense)
    multiply_matrices = staticmethod(multiply_matrices)
    solve_positive_definite = staticmethod(solve_positive_definite)
    wrap_block_matrix = staticmethod(HostMatrix)

    def get_thread_count(self) -> int:
        return pool.thread_count

    def set_thread_count(self, thread_count: int) -> None:
        pool.set_thread_count(thread_count)


BACKEND: CpuBackend[Feedback] = _Backend()
