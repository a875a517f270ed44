"""NVIDIA's load generator, over both transports."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.modules import Mlp, save_model
from tests.support.triton import MLP_CONFIG, save_triton


@pytest.fixture(scope="module")
def perf_analyzer(tmp_path_factory):
    """Its wheel is for glibc 2.38, so it runs on the test environment's own."""
    folder = tmp_path_factory.mktemp("perf_analyzer")
    wheel = ["--platform", "manylinux_2_38_x86_64", "--no-deps", "perf-analyzer==2.60.0"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", folder, *wheel], check=True
    )
    glibc = Path(sys.base_prefix, "x86_64-conda-linux-gnu/sysroot/lib64")
    loader = [glibc / "ld-linux-x86-64.so.2", "--library-path", f"{glibc}:{sys.base_prefix}/lib"]
    return [*loader, folder / "perf_analyzer/bin/perf_analyzer"]


@pytest.mark.parametrize(
    ("transport", "options"),
    [
        ("grpc", "-m triton -b 2"),
        ("grpc", "-m triton --streaming --async"),
        ("grpc", "-m traced --shape x:1,4"),
        ("http", "-m triton -x 1 --async"),
        ("http", "-m batched"),
        ("http", "-m batched --input-tensor-format json --output-tensor-format json"),
    ],
)
def test_it_measures_and_reads_the_servers_statistics(
    perf_analyzer, serve, models, tmp_path, transport, options
):
    policy = "dynamic_batching {} version_policy { all {} }"
    save_triton(models / "triton", MLP_CONFIG + policy, {1: Mlp(1), 2: Mlp(2)})
    save_model(models / "traced", torch.jit.trace(Mlp(), torch.ones(2, 4)))
    save_model(models / "batched", torch.jit.trace(Mlp(), torch.ones(2, 4)), "batching: {}")
    daemon = serve()
    address = daemon.address if transport == "grpc" else daemon.http_address
    command = [*perf_analyzer, "-i", transport, "-u", address, *options.split()]
    command += ["--concurrency-range", "4", "-f", tmp_path / "report.csv"]
    # Avoid --request-count: perf_analyzer can miss the first replies, and then waits forever.
    command += ["--measurement-mode", "count_windows", "--measurement-request-count", "400"]
    # The test is of the protocol, so the figures need not settle.
    command += ["--stability-percentage", "100000"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | {"no_proxy": "*"}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    with (tmp_path / "report.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["Inferences/Second"]) > 0
    assert int(re.search(r"Successful request count: (\d+)", result.stdout)[1]) > 0
    answered = daemon.metric("torchd_requests_total", code="OK")
    assert answered == daemon.metric("torchd_requests_total") >= 400
