"""Rows made up for the tests, and the public files."""

import pytest

from tests.support import ROOT

PUBLIC = ROOT.parent / "shared" / "tunableop"
needs_public_files = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"needs the files in {PUBLIC}")

HEADER = ["Validator,PT_VERSION,2.11.0", "Validator,GCN_ARCH_NAME,gfx90a:sramecc+:xnack-"]
LINEAR = "GemmTunableOp_Half_TN,tn_24_10_40_ld_40_40_24"
"""`Linear(40, 24)` on 10 rows."""
BATCHED = "GemmStridedBatchedTunableOp_float_NT,nt_6_7_9_B_5_ld_6_7_6"
SCALED = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_BFloat16_TN,tn_48_16_32_ld_32_32_48_rw_1_bias_BFloat16"
TAIL = "BLAS_PARAMS: - { function: matmul, M: 24, N: 10, K: 40 }"


def write(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path
