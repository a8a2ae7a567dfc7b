"""The real kernels compile and assemble to the intended instructions. This needs no GPU."""

import re
import subprocess

import numpy as np
import pytest

import nq
from tests.support import DTYPES

F32, INT8 = np.dtype(np.float32), np.dtype(np.int8)
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 6): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
NO_SPILLS = "0 bytes stack frame, 0 bytes spill stores"


def parametrize_capability(*capabilities):
    ids = ["sm_{}{}".format(*capability) for capability in capabilities]
    return pytest.mark.parametrize("capability", capabilities, ids=ids)


parametrize_architectures = parametrize_capability((8, 0), (9, 0))


def assemble_ptx(ptx, directory):
    """Return the resource report of ptxas."""
    from cuda.pathfinder import find_nvidia_binary_utility

    (directory / "kernel.ptx").write_text(ptx)
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    command = find_nvidia_binary_utility("ptxas"), "-v", f"-arch={architecture}", "kernel.ptx"
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr


def list_tilings(tensor_type, capability):
    from nq.cuda import tiling
    from nq.cuda.fragments import get_weight_layout
    from nq.cuda.properties import Properties

    layout = get_weight_layout(nq.formats.get(tensor_type) or np.dtype(tensor_type))
    term_count = 1 if layout.format else 3 if layout.element == "bf16" else 2
    properties = Properties("", capability, 100, SHARED_KIB[capability] << 10)
    return layout, tiling.list_tilings(layout, properties, term_count)


def check_tensor_core_kernel(layout, tiling, capability, directory):
    from nq.cuda.tensor_cores import build_tensor_core_kernel

    kernel = build_tensor_core_kernel(layout, tiling)
    assert kernel.shared_bytes <= SHARED_KIB[capability] << 10
    ptx = kernel.compile_ptx(capability)
    assert ("wgmma.mma_async" if tiling.wgmma_slice_count else "mma.sync") in ptx
    assert "cp.async.cg" in ptx
    report = assemble_ptx(ptx, directory)
    assert NO_SPILLS in report
    assert "serialized" not in report  # ptxas serializes wgmma that it cannot analyze


TENSOR_TYPES = [*nq.formats, "int8", "float16", "bfloat16", "float32"]


@pytest.mark.parametrize(("index", "tensor_type"), list(enumerate(TENSOR_TYPES)), ids=TENSOR_TYPES)
def test_each_tensor_type_assembles_for_tensor_cores(index, tensor_type, tmp_path):
    """Each type uses one architecture and one small tiling. The slow test covers all of them."""
    capability = [*SHARED_KIB][1 + index % 5]
    layout, tilings = list_tilings(tensor_type, capability)
    check_tensor_core_kernel(layout, tilings[index % min(3, len(tilings))], capability, tmp_path)


@parametrize_capability((8, 0), (9, 0), (12, 0))
def test_each_tiling_assembles(capability, tmp_path):
    layout, tilings = list_tilings("q4_0", capability)
    for tiling in tilings:
        check_tensor_core_kernel(layout, tiling, capability, tmp_path)


@pytest.mark.slow
@parametrize_capability(*list(SHARED_KIB)[1:])
@pytest.mark.parametrize("tensor_type", TENSOR_TYPES)
def test_every_tiling_of_every_tensor_type_assembles(tensor_type, capability, tmp_path):
    layout, tilings = list_tilings(tensor_type, capability)
    for tiling in tilings:
        check_tensor_core_kernel(layout, tiling, capability, tmp_path)


@parametrize_capability((7, 5), (9, 0))
def test_matvec_has_wide_loads_dp4a_and_no_spills(format, capability, tmp_path):
    from nq.cuda import tiles

    ptx = tiles.build_block_product_kernel(format, 1, False).compile_ptx(capability)
    assert ptx.count("ld.global.nc.L1::no_allocate.v4.u32") >= 3
    assert "dp4a.u32.s32" in ptx
    assert "shfl.sync.bfly" in ptx
    assert NO_SPILLS in assemble_ptx(ptx, tmp_path)


@parametrize_architectures
def test_quantize_kernel_has_no_contractible_or_approximate_instructions(format, capability):
    from nq.cuda import convert

    ptx = convert.build_quantize_kernel(format, F32, True).compile_ptx(capability)
    assert "mul.rn.f32" in ptx
    assert not re.findall(r"\bmul\.f32|\.approx|\.ftz|div\.full", ptx)


@parametrize_capability((7, 5), (10, 0))
def test_other_kernels_of_each_format_compile(format, capability):
    from nq.cuda import activations, convert, dequantization, packing, tiles
    from nq.cuda.intrinsics import ISA
    from nq.cuda.panels import GgmlBlock, PanelBlock
    from nq.kernels.activations import ActivationBlock

    for kernel in (
        dequantization.build_dequantize_kernel(format, F32),
        packing.build_normalizers_kernel(format),
        convert.build_relayout_kernel(format, GgmlBlock, PanelBlock),
        convert.build_relayout_kernel(format, PanelBlock, GgmlBlock),
        convert.build_relayout_kernel(format, PanelBlock, PanelBlock),
        activations.build_prepare_kernel(ActivationBlock.from_format(format, ISA), F32, 1),
        tiles.build_block_product_kernel(format, 2, False),
        tiles.build_block_product_kernel(format, 1, True),
    ):
        assert ".target sm_{}{}".format(*capability) in kernel.compile_ptx(capability)


@parametrize_capability((7, 5), (9, 0))
@pytest.mark.parametrize("dtype", [*map(np.dtype, DTYPES)])
def test_every_dtype_and_tile_assembles(dtype, capability):
    from nq.cuda import (
        activations,
        convert,
        dense,
        dequantization,
        packing,
        routing,
        squares,
        tiles,
    )

    format = nq.formats["q4_0"]
    for kernel in (
        convert.build_quantize_kernel(format, dtype, False),
        dequantization.build_dequantize_kernel(format, dtype),
        convert.build_copy_kernel(dtype.itemsize),
        activations.build_prepare_kernel(None, dtype, 1),
        dense.build_add_rows_kernel(),
        dense.build_convert_kernel(dtype, F32),
        dense.build_extremes_kernel(dtype),
        dense.build_convert_kernel(dtype, INT8),
        dense.build_convert_kernel(INT8, dtype),
        tiles.build_dense_product_kernel(dtype, F32, 1),
        tiles.build_dense_product_kernel(INT8, dtype, 4),
        squares.build_squares_kernel(dtype),
        routing.build_routing_kernel(np.dtype(f"i{dtype.itemsize}"), 8),
        *(
            (
                packing.build_pack_kernel(dtype, 256, "f16", 1, 16),
                packing.build_pack_kernel(dtype, 4, "bf16", 3, 8),
                packing.build_partial_sums_kernel(),
                packing.build_rescale_kernel(),
            )
            * (capability >= (8, 0))
        ),
        *(
            tiles.build_block_product_kernel(format, tile, float_activations)
            for tile in (1, 2, 4, 8)
            for float_activations in (False, True)
        ),
    ):
        symbol, cubin = kernel.assemble_cubin(capability)
        assert cubin.startswith(b"\x7fELF")
        assert symbol + b"\0" in cubin
