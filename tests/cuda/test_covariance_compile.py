"""The covariance kernels assemble_ptx without spills, and the products stay in registers."""

import numpy as np
import pytest

import nq
from tests.cuda.test_compile import NO_SPILLS, assemble_ptx, parametrize_capability

parametrize_architectures = parametrize_capability((7, 5), (8, 0), (9, 0))


@parametrize_architectures
def test_products_and_cholesky_use_no_local_memory(capability, tmp_path):
    from nq.cuda import cholesky, factoring, gemm, outer_products

    for kernel in (
        gemm.build_update_kernel(-1, True),
        outer_products.build_accumulate_kernel(),
        cholesky.build_strip_kernel(),
        factoring.build_loss_kernel(256),
    ):
        ptx = kernel.compile_ptx(capability)
        assert "ld.global.v4" in ptx
        assert "__local_depot" not in ptx
        assert NO_SPILLS in assemble_ptx(ptx, tmp_path)


def test_plan_and_encoder_kernels_do_not_spill(tmp_path):
    from nq.cuda import factoring, feedback, gemm

    for kernel in (
        gemm.build_gather_kernel(np.dtype(np.float16)),
        factoring.build_permute_kernel(),
        factoring.build_importance_kernel(),
        factoring.build_coefficients_kernel(32),
        factoring.build_earlier_parts_kernel(256, 16, "earlier_groups"),
        factoring.build_other_joint_codes_kernel(256, 8),
        feedback.build_grid_detection_kernel(nq.formats["q4_0"]),
        feedback.build_encode_kernel(nq.formats["q4_0"]),
    ):
        assert " 0 bytes spill stores" in assemble_ptx(kernel.compile_ptx((9, 0)), tmp_path)


@pytest.mark.slow
@parametrize_architectures
def test_encoder_does_not_spill_in_any_format(format, capability, tmp_path):
    from nq.cuda import feedback

    ptx = feedback.build_encode_kernel(format).compile_ptx(capability)
    assert " 0 bytes spill stores" in assemble_ptx(ptx, tmp_path)
