"""Measures torchd beside its limits. Contenders take turns, on the same cores."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import re
import statistics
import subprocess
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support import real_models
from tests.support.daemon import Daemon
from tests.support.modules import save_holder, save_model
from tests.support.paths import BIN, EXAMPLE
from tests.support.relay import Relay
from tests.support.wire import predict_request

CORES = sorted(os.sched_getaffinity(0))


def run(program, *arguments, cores=CORES):
    output = subprocess.check_output([BIN / program, *map(str, arguments)], preexec_fn=on(cores))
    return [float(word) for word in output.split()]


def on(cores):
    return functools.partial(os.sched_setaffinity, 0, cores)


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Bench(contextlib.ExitStack):
    def __init__(self, rounds, seconds):
        super().__init__()
        self.rounds, self.seconds = rounds, seconds
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def serve(self, module, inputs, batch, cores=CORES):
        """A daemon whose answer has been checked against Python's."""
        root = self.folder / f"batch-{batch}"
        save_model(root / "m", module, f"batching: {{max_size: {batch}}}")
        daemon = Daemon(root / "m", "--state-dir", root / "state", preexec_fn=on(cores))
        self.callback(daemon.stop)
        expected = module(**inputs)
        expected = expected if isinstance(expected, dict) else {"output": expected}
        assert_close(daemon.predict("m", **inputs), expected, rtol=1e-4, atol=1e-4)
        return daemon

    def request_file(self, inputs):
        (self.folder / "request").write_bytes(predict_request("m", inputs).SerializeToString())
        return self.folder / "request"

    def compare(self, title, contenders, baselines, best):
        """Prints each contender's median, and its ratio in each round to the best baseline."""
        results = {name: [] for name in contenders}
        for turn in range(self.rounds + 1):
            for name in list(contenders)[:: 1 if turn % 2 else -1]:
                result = contenders[name](self.seconds if turn else 0.5)
                if turn:
                    results[name].append(result)
        baseline = best(baselines, key=lambda name: statistics.median(results[name]))
        print(f"\n| {title} | Median | Range | Ratio |\n|---|--:|--:|--:|")
        for name, values in results.items():
            ratio = statistics.median(a / b for a, b in zip(values, results[baseline], strict=True))
            spread = f"{min(values):.1f} to {max(values):.1f}"
            print(
                f"| {name} | {statistics.median(values):.1f} | {spread} | {ratio:.2f} |", flush=True
            )


def tiny(bench):
    server_cores, client_cores = CORES[:1], CORES[1:] or CORES
    inputs = {"x": torch.rand(1, 64) * 16}
    request = bench.request_file(inputs)
    echo = subprocess.Popen(
        [BIN / "bench_echo"], stdout=subprocess.PIPE, preexec_fn=on(server_cores)
    )
    bench.callback(echo.kill)

    def cost(process, address, seconds):
        before = cpu_seconds(process)
        calls, _ = run("bench_load", address, request, 64, seconds, cores=client_cores)
        return (cpu_seconds(process) - before) / calls * 1e6

    contenders = {
        "bare gRPC echo": functools.partial(cost, echo, f"127.0.0.1:{int(echo.stdout.readline())}")
    }
    module = torch.jit.load(EXAMPLE / "digits/model.pt")
    for name, batch in (("torchd", 0), ("torchd, batches of up to 64", 64)):
        daemon = bench.serve(module, inputs, batch, server_cores)
        contenders[name] = functools.partial(cost, daemon.process, daemon.address)
    bench.compare(
        "Digits, 64 in flight: server CPU per request, µs", contenders, ["bare gRPC echo"], min
    )


def throughput(bench, title, module, inputs):
    module = real_models.trace(module, inputs)
    module.save(bench.folder / "model.pt")
    request = bench.request_file(inputs)

    def loop(rows, loops, threads, seconds):
        return run("bench_loop", bench.folder / "model.pt", request, rows, loops, threads, seconds)[
            0
        ]

    def served(daemon, seconds):
        calls, taken = run("bench_load", daemon.address, request, 16 * len(CORES), seconds)
        return calls / taken

    contenders = {
        f"{loops} loop(s) of {threads} thread(s), batches of {rows}": functools.partial(
            loop, rows, loops, threads
        )
        for rows in (1, 8)
        for loops, threads in ((len(CORES), 1), (1, len(CORES)))
    }
    loops = list(contenders)
    for name, batch in (("torchd", 0), ("torchd, batches of up to 8", 8)):
        contenders[name] = functools.partial(served, bench.serve(module, inputs, batch))
    bench.compare(f"{title}: requests per second", contenders, loops, max)


def resnet(bench):
    throughput(
        bench,
        "ResNet-18, one 224 x 224 image",
        real_models.resnet(),
        {"x": torch.randn(1, 3, 224, 224)},
    )


def minilm(bench):
    inputs = real_models.tokenize(" ".join(["word"] * 30))
    title = f"all-MiniLM-L6-v2, {inputs['input_ids'].shape[1]} tokens"
    throughput(bench, title, real_models.minilm(), inputs)


def kinds(bench):
    def loop(code, mode, seconds):
        return run("bench_kinds", code, mode, seconds / 4, cores=CORES[:1])[0]

    names = {
        "untracked": "LibTorch alone",
        "none": "torchd, no kinds",
        "kinds": "torchd, with kinds",
    }
    for code in ("eager", "script"):
        contenders = {name: functools.partial(loop, code, mode) for mode, name in names.items()}
        title = f"1,000 additions of 4 elements, {code}: µs"
        bench.compare(title, contenders, ["LibTorch alone"], min)


def clones(bench):
    def clone(code, generations, seconds):
        return run("bench_clones", code, generations, seconds / 4, cores=CORES[:1])[0]

    for code in ("eager", "script"):
        contenders = {f"generation {n:,}": functools.partial(clone, code, n - 1) for n in (1, 1000)}
        bench.compare(f"A clone of 20 layers, {code}: µs", contenders, ["generation 1"], min)


def delta(bench):
    layers = {f"layer{i}": torch.randn(640, 1024) for i in range(100)}
    tensors = layers | {"table": torch.randn(67_072, 1024)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    daemon = Daemon(save_holder(bench.folder / "m", tensors), "--state-dir", bench.folder / "state")
    bench.callback(daemon.stop)
    file, steps = bench.folder / "weights", itertools.count()

    def whole_tensors():
        for name in random.sample(list(layers), 2):
            tensors[name] += 1

    def rows():
        first = random.randrange(60_000)
        tensors["table"][first : first + 1311] += 1

    def push(save, change, *options):
        change()
        save("x" * next(steps))  # its length moves every tensor
        with Relay(daemon.address) as relay:
            daemon.ctl("push", "m", file, *options, server=relay.address)
        assert daemon.pull("m") == file.read_bytes()
        return f"{100 * relay.sent / size:.2f}% | {100 * relay.received / size:.2f}%"

    print(f"\n| Pushing {size >> 20} MiB, 1% changed | Sent | Received |\n|---|--:|--:|")
    for form, save in {
        "safetensors": lambda note: safetensors.torch.save_file(tensors, file, {"note": note}),
        "torch.save": lambda note: torch.save({"note": note, "model": tensors}, file),
    }.items():
        print(f"| {form}, with --whole | {push(save, rows, '--whole')} |")
        print(f"| {form}, two whole tensors | {push(save, whole_tensors)} |")
        print(f"| {form}, one run of rows | {push(save, rows)} |", flush=True)


def main():
    benchmarks = {
        function.__name__: function for function in (tiny, resnet, minilm, kinds, clones, delta)
    }
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(benchmarks))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4)
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    print(f"{len(CORES)} cores of {processor}; {arguments.rounds} rounds of {arguments.seconds} s")
    for name in arguments.names or benchmarks:
        with Bench(arguments.rounds, arguments.seconds) as bench:
            benchmarks[name](bench)


if __name__ == "__main__":
    main()
