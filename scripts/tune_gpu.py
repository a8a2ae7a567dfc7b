"""Time the neighbours of the tilings that nq/cuda/tiling.py chooses, and list the fastest.

python scripts/tune_gpu.py [FORMAT...]
"""

import sys

import numpy as np
from measure_gpu import SIMULATED, compile_in_processes, format_table

import nq
from nq.bench import gpu
from nq.bench.graphs import get_first_gpu

get_first_gpu()
from nq.cuda import tiling  # noqa: E402
from nq.cuda.fragments import get_weight_layout  # noqa: E402
from nq.cuda.plans import Problem  # noqa: E402
from nq.cuda.weights import get_planner  # noqa: E402

FIELDS = (
    "tokens_per_tile",
    "panels_per_warp",
    "row_warp_count",
    "column_warp_count",
    "k_tiles_per_stage",
    "wgmma_slice_count",
)
BATCH_SIZES = (8,) if SIMULATED else (8, 16, 64, 512)


def list_neighbouring_tilings(format, token_count):
    """Return the chosen (tiling, split count), then each with one number halved or doubled."""
    device, float32 = get_first_gpu(), np.dtype(np.float32)
    shape, strides = (1, gpu.WIDTH, gpu.WIDTH), (4 * gpu.WIDTH, 4)
    default_tiling, split_count = tiling.choose_tiling(
        Problem(device, format, (), *shape, float32, strides, token_count)
    )
    candidates = [
        (default_tiling, split_count),
        (default_tiling, 2 * split_count),
        (default_tiling, split_count // 2 or 1),
    ]
    for field in FIELDS[: 2 if SIMULATED else None]:
        for value in (getattr(default_tiling, field) // 2, getattr(default_tiling, field) * 2):
            other = default_tiling._replace(**{field: value})
            if value and other.is_valid:
                limit = device.properties.shared_bytes
                if other := tiling.fit_tiling(get_weight_layout(format), other, limit):
                    candidates.append((other, split_count))
    return list(dict.fromkeys(candidates))


def measure_tiling(job):
    name, token_count, choice = job
    get_planner.cache_clear()
    tiling.choose_tiling = lambda problem: choice
    seconds, error = gpu.measure_product(nq.formats[name], gpu.WIDTH, gpu.WIDTH, token_count)
    return 1e6 * seconds if error < 0.02 else float("inf")


def main(names):
    cases = {
        (n, size): list_neighbouring_tilings(nq.formats[n], size)
        for n in names
        for size in BATCH_SIZES
    }
    if not SIMULATED:
        compile_in_processes(
            measure_tiling, [(*case, c) for case in cases for c in cases[case]][::-1]
        )
    rows = []
    for case, choices in cases.items():
        times = {choice: measure_tiling((*case, choice)) for choice in choices}
        for choice in dict.fromkeys([choices[0], *sorted(times, key=times.get)[:3]]):
            numbers = (*case, *choice[0][:7], choice[1], f"{times[choice]:.1f}")
            rows.append([*map(str, numbers), "chosen" * (choice == choices[0])])
    headings = ["format", "batch", *tiling.Tiling._fields[:7], "split_count", "us", ""]
    print(format_table(headings, rows))


if __name__ == "__main__":
    main(sys.argv[1:] or ["q4_0" if SIMULATED else "q4_k"])
