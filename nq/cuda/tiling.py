"""Choosing how a product uses tensor cores. `scripts/tune_gpu.py` measures the alternatives."""

from __future__ import annotations

from collections.abc import Iterator

from nq.blocks.arithmetic import divide_up
from nq.blocks.codes import Grid
from nq.blocks.format import Format
from nq.cuda.cublas import MAX_DIMENSION, CublasPlan, load_cublas
from nq.cuda.fragments import K_TILE_COLUMNS, WeightLayout, get_weight_layout
from nq.cuda.generic import pack_codebook
from nq.cuda.intrinsics import SIMULATED
from nq.cuda.plans import CheckedPlan, Problem, TensorCorePlan
from nq.cuda.properties import Properties
from nq.cuda.tensor_cores import Stages, Tiling

MIN_CUBLAS_TOKENS = 1024
MAX_STAGE_COUNT, MAX_SPLIT_COUNT = 8, 8
# The widest tiling for each size of tile; `fit_tiling` narrows it and sets its stage count.
MMA_TILINGS = (
    Tiling(8, 1, 4, 4, 1, 0),
    Tiling(16, 1, 4, 4, 1, 0),
    Tiling(32, 2, 4, 2, 1, 0),
    Tiling(64, 1, 8, 1, 1, 0),
)
WGMMA_TILINGS = (
    *MMA_TILINGS[:2],
    Tiling(32, 1, 4, 2, 1, 0, 4),
    Tiling(64, 1, 8, 1, 1, 0, 4),
    Tiling(128, 1, 8, 1, 1, 0, 4),
    Tiling(256, 1, 8, 1, 1, 0, 2),
)
SIMULATED_TILINGS = (Tiling(8, 1, 1, 1, 1, 0),)  # each CUDA thread needs a Python thread


def count_activation_terms(problem: Problem) -> int:
    """Dense and int8 weights get float32's precision, except bfloat16 in batches, as on CPUs."""
    layout = get_weight_layout(problem.tensor_type)
    if layout.format or (layout.fingerprint == "bfloat16" and problem.slot_count > 1):
        return 1
    return 3 if layout.element == "bf16" else 2


def fit_tiling(layout: WeightLayout, tiling: Tiling, shared_bytes: int) -> Tiling | None:
    """Return `tiling` with the stages that fit `shared_bytes`, halving warps until three do.

    Returns None if the tile would get fewer rows than tokens: a smaller tile then loads less.
    """
    if layout.format and isinstance(layout.format.codes, Grid):
        shared_bytes -= pack_codebook(layout.format.codes).nbytes
    while (stage_count := shared_bytes // Stages(layout, tiling).stage_bytes) < 3:
        if tiling.column_warp_count > 1:
            tiling = tiling._replace(column_warp_count=tiling.column_warp_count // 2)
        elif tiling.row_count > max(tiling.tokens_per_tile, 64 if tiling.wgmma_slice_count else 32):
            tiling = tiling._replace(row_warp_count=tiling.row_warp_count // 2)
        else:
            return None
    return tiling._replace(stage_count=min(stage_count, MAX_STAGE_COUNT))


def list_tilings(layout: WeightLayout, properties: Properties, term_count: int) -> list[Tiling]:
    """Return the tilings that fit the GPU, by increasing tile size."""
    tilings = WGMMA_TILINGS if properties.capability == (9, 0) else MMA_TILINGS
    fitted = (
        fit_tiling(
            layout, tiling._replace(activation_term_count=term_count), properties.shared_bytes
        )
        for tiling in (SIMULATED_TILINGS if SIMULATED else tilings)
    )
    return [tiling for tiling in fitted if tiling]


def choose_tiling(problem: Problem) -> tuple[Tiling, int]:
    """Return a tiling, and the number of thread blocks that divide a tile's columns (split-K)."""
    layout, properties = get_weight_layout(problem.tensor_type), problem.gpu.properties
    tilings = list_tilings(layout, properties, count_activation_terms(problem))
    expected_token_count = divide_up(problem.slot_count, problem.expert_count)
    tiling = next((t for t in tilings if t.tokens_per_tile >= expected_token_count), tilings[-1])
    if problem.index_dtype is not None:
        return tiling, 1
    tile_count = divide_up(problem.row_count, tiling.row_count)
    tile_count *= divide_up(problem.slot_count, tiling.tokens_per_tile)
    max_split_count = min(MAX_SPLIT_COUNT, problem.column_count // (8 * K_TILE_COLUMNS))
    return tiling, max(1, min(properties.multiprocessor_count // tile_count, max_split_count))


def _should_use_cublas(problem: Problem) -> bool:
    largest = max(problem.slot_count, problem.row_count, problem.column_count)
    is_large = problem.slot_count >= MIN_CUBLAS_TOKENS and largest <= MAX_DIMENSION
    return is_large and problem.index_dtype is None and not SIMULATED and bool(load_cublas())


def iterate_candidate_plans(problem: Problem) -> Iterator[CheckedPlan]:
    """Yield the plans that use tensor cores, the fastest first."""
    if isinstance(problem.tensor_type, Format):
        if (
            problem.slot_count <= problem.expert_count
        ):  # dp4a decodes in a third of the instructions
            return
        if _should_use_cublas(problem):
            yield CublasPlan(problem, problem.tensor_type)
    yield TensorCorePlan(problem, *choose_tiling(problem))
