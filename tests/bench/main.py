"""Measures torchd beside its peers and its limits. Contenders take turns, on the same cores."""

import argparse
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformers

from tests.bench import (
    adapters,
    changes,
    devices,
    fleet,
    interfaces,
    library,
    models,
    plot,
    precision,
    runtimes,
    scale,
    serving,
    swaps,
    tasks,
)
from tests.bench.harness import CORES, Bench
from tests.conftest import write_schema
from tests.support.paths import BIN

BENCHMARKS = {
    function.__name__: function
    for function in (
        serving.tiny,
        serving.resnet,
        serving.minilm,
        serving.latency,
        precision.precision,
        runtimes.runtimes,
        interfaces.interfaces,
        models.models,
        devices.device,
        tasks.embed,
        tasks.rerank,
        tasks.classify,
        tasks.tokenize,
        serving.flood,
        serving.overload,
        swaps.push,
        swaps.tail,
        swaps.interference,
        swaps.footprint,
        swaps.delta,
        changes.changes,
        changes.fleet_changes,
        changes.creep,
        adapters.adapters,
        fleet.converge,
        scale.scale,
        library.kinds,
        library.clones,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of each turn")
    parser.add_argument(
        "--scale",
        type=int,
        default=1,
        help="makes the models of changes, fleet_changes, creep and interference this many times "
        "512 MiB; 10 needs 20 GiB of memory (50 for the fleet) and 50 GiB of disk",
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the models' names")
    parser.add_argument("--device", help="runs the benchmark `device` alone, on this one")
    parser.add_argument("--no-peers", action="store_true", help="nor ONNX Runtime")
    parser.add_argument("--plot", type=Path, default=BIN.parent / "bench.png", metavar="FILE")
    arguments = parser.parse_args()
    if arguments.device:
        if set(arguments.names) - {"device"}:
            parser.error("only the benchmark `device` takes --device")
        if arguments.device.startswith("cuda") and not torch.cuda.is_available():
            parser.error(f"--device: PyTorch {torch.__version__} sees no GPU")
        arguments.names = ["device"]

    write_schema()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    print(f"{len(CORES)} cores of {processor}; {arguments.rounds} rounds of {arguments.seconds} s")
    charts, failed = {}, []
    for name in arguments.names or BENCHMARKS:
        print(f"\n## {name}\n", flush=True)
        bench = Bench(
            arguments.rounds,
            arguments.seconds,
            not arguments.no_peers,
            charts,
            arguments.scale,
            arguments.only,
            arguments.device or "cpu",
        )
        try:
            with bench:
                BENCHMARKS[name](bench)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if charts:
        plot.draw(charts, arguments.plot)
        print(f"\nThe plot is {arguments.plot}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
