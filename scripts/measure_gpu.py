"""Run the GPU benchmark, and write figures.json and the tables of docs/gpu.md as tables.md.

python scripts/measure_gpu.py OUTPUT_DIRECTORY
"""

import dataclasses
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numba

import nq
from nq.bench import cpu, gpu, gpu_calibration, timing
from nq.bench.graphs import get_first_gpu

SIMULATED = bool(numba.config.ENABLE_CUDASIM)
FORMATS = sorted(nq.formats.values(), key=lambda format: -format.bits_per_weight)
FEEDBACK_FORMATS = [nq.formats[name] for name in ("q4_0", "q4_k", "iq2_xs")]
if SIMULATED:
    FORMATS = FEEDBACK_FORMATS = [nq.formats["q4_0"]]
    gpu.WIDTH = gpu_calibration.WIDTH = gpu_calibration.CHECKED_ROW_COUNT = 32
    gpu.STREAMED_BYTES, gpu.ROTATED_BYTES, gpu.CALLS_PER_BATCH, gpu.BATCH_SIZES = 360, 0, 1, (1, 8)
    cpu.WIDTH, timing.ROUND_COUNT = 256, 1


def list_tables():
    return gpu.build_tables(FORMATS) | gpu_calibration.build_tables(FEEDBACK_FORMATS)


def compile_row(row):
    """Fill the kernel cache. Compiling takes far longer than measuring, so it runs in parallel."""
    timing.ROUND_COUNT, timing.SAMPLE_SECONDS = 1, 0
    for name, (_, cases) in list_tables().items():
        if row in cases and name != "calls":
            cases[row]()


def compile_in_processes(function, items):
    """Call `function` on each item. Errors are ignored here: they recur in the measurement."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
        for item in items:
            executor.submit(function, item)


def format_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def tabulate_formats(measurements):
    batches = [measurements[f"batch{size}"] for size in gpu.BATCH_SIZES]

    def format_bandwidth_fraction(result):
        return f"{result['seconds']['copying'] / result['seconds']['nq']:.0%}"

    def list_times(row, implementation):
        return [f"{1e6 * batch[row]['seconds'][implementation]:.1f}" for batch in batches]

    rows = []
    if "PyTorch" in batches[0][FORMATS[0].name]["seconds"]:
        rows.append(["PyTorch bfloat16", *list_times(FORMATS[0].name, "PyTorch"), "", "", ""])
    for name in (format.name for format in FORMATS):
        fractions = (
            format_bandwidth_fraction(measurements[table][name])
            for table in ("stream", "dequantize")
        )
        rate = (
            measurements["quantize"][name]["work"] / measurements["quantize"][name]["seconds"]["nq"]
        )
        rows.append([name.upper(), *list_times(name, "nq"), *fractions, f"{rate:.3g}"])
    sizes = (f"batch {size}, us" for size in gpu.BATCH_SIZES)
    return format_table(["", *sizes, "matvec", "dequantize", "quantize, G weights/s"], rows)


def tabulate_call_times(measurements):
    rows = [
        [
            f"{table}, {row}",
            name,
            f"{1e6 * seconds / (gpu.CALLS_PER_BATCH if table == 'calls' else 1):,.1f}",
        ]
        for table in ("calls", "covariance", "feedback")
        for row, result in measurements[table].items()
        for name, seconds in result["seconds"].items()
    ]
    return format_table(["work", "implementation", "us"], rows)


def tabulate_cpu_scaling():
    format, rows = nq.formats["q4_0"], []
    cases = {
        "quantize": lambda: cpu.measure_quantize(format, True),
        **{
            f"batch {n}": lambda n=n: cpu.measure_matmul(format, n, cpu.WIDTH, cpu.WIDTH)
            for n in (1, 8, 512)
        },
    }
    for thread_count in (1 << n for n in range(nq.get_num_threads().bit_length())):
        nq.set_num_threads(thread_count)
        times = (f"{1e6 * case().seconds['nq']:,.0f}" for case in cases.values())
        rows.append([str(thread_count), *times])
    return format_table(["CPU threads", *(f"Q4_0 {name}, us" for name in cases)], rows)


def main(output_directory):
    identity, measurements = get_first_gpu().properties.identity, {}
    if not SIMULATED:
        compile_in_processes(compile_row, [format.name for format in FORMATS][::-1])
    for name, (_, cases) in list_tables().items():
        measurements[name] = {row: dataclasses.asdict(case()) for row, case in cases.items()}
        (output_directory / "figures.json").write_text(json.dumps(measurements, indent=1))
    bandwidth = gpu.measure_copy_bandwidth(gpu.STREAMED_BYTES) / 1e9
    text = f"{identity}, {os.cpu_count()} CPU cores. Copy bandwidth: {bandwidth:,.0f} GB/s.\n\n"
    for tabulate in (tabulate_formats, tabulate_call_times, lambda _: tabulate_cpu_scaling()):
        text += tabulate(measurements)
        (output_directory / "tables.md").write_text(text)
    print(text)
    errors = (
        r["errors"].get("nq", 0)
        for n, t in measurements.items()
        if n != "feedback"
        for r in t.values()
    )
    if not all(error < 0.02 for error in errors):
        sys.exit("a timed result is wrong: see the errors in figures.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
