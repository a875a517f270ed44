"""Runs the kernels' tests with the code that older CPUs get, and on several threads."""

import os
import subprocess

import pytest

from tests.support.paths import BIN


@pytest.mark.parametrize(
    ("newest", "threads"), [("AVX2", 1), ("AVX2_VNNI", 3), ("AVX512_CORE", 2), ("ALL", 1)]
)
def test_the_kernels_agree_with_libtorch(newest, threads):
    limits = {"ONEDNN_MAX_CPU_ISA": newest, "OMP_NUM_THREADS": str(threads)}
    run = subprocess.run(
        [BIN / "torchd_tests", "--gtest_filter=KernelTest.*", "--gtest_brief=1"],
        env=os.environ | limits | {"MKL_NUM_THREADS": str(threads), "MKL_DYNAMIC": "false"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout
    assert "PASSED  ] 0 tests" not in run.stdout
