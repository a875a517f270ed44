"""Starts contenders, puts them under load, and compares them in turns."""

import contextlib
import functools
import os
import re
import shutil
import statistics
import struct
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.bench import peers
from tests.support.daemon import Daemon
from tests.support.paths import BIN
from tests.support.wire import predict_request

CORES = sorted(os.sched_getaffinity(0))
PREDICT = "/torchd.v1.Inference/Predict"


def on(cores):
    return functools.partial(os.sched_setaffinity, 0, cores)


def run(program, *arguments, cores=CORES):
    output = subprocess.check_output([BIN / program, *map(str, arguments)], preexec_fn=on(cores))
    return [float(word) for word in output.split()]


def cpu_seconds(pids):
    stats = (Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split() for pid in pids)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def memory(daemon, key="Pss", file="smaps_rollup"):
    lines = Path(f"/proc/{daemon.process.pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:")) * 1024


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_table(heading, rows):
    print(f"\n| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


class Outcome(NamedTuple):
    answered: float
    failed: float
    seconds: float
    p50: float  # in milliseconds
    p99: float
    refused: float  # of those that failed, with RESOURCE_EXHAUSTED
    refused_p99: float

    @property
    def rate(self):
        return self.answered / self.seconds


@dataclass
class Target:
    """A gRPC method, and a file of requests for it."""

    address: str
    method: str
    requests: Path
    pids: list[int]

    def load(self, seconds, cores=CORES, may_fail=False, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        arguments = self.address, self.method, self.requests, f"--seconds={seconds}", *flags
        outcome = Outcome(*run("bench_load", *arguments, cores=cores))
        assert may_fail or outcome.failed == 0, f"{outcome.failed:.0f} requests failed"
        return outcome


@dataclass
class Bench(contextlib.ExitStack):
    rounds: int
    seconds: float
    with_peers: bool = True
    charts: dict = field(default_factory=dict)  # each contender's results, by the chart's title
    scale: int = 1  # of the models that are swapped, in units of 512 MiB
    only: str = ""  # a pattern for the models' names
    device: str = "cpu"

    def __post_init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def chosen(self, models):
        return [item for item in models.items() if re.search(self.only, item[0], re.IGNORECASE)]

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def remove(self, *folders):
        for folder in folders:
            shutil.rmtree(folder)

    def start(self, path, *flags, cores=CORES, state=None, **options):
        flags = "--state-dir", state or self.new_folder(), *flags
        daemon = Daemon(path, *flags, preexec_fn=on(cores), **options)
        self.callback(lambda: daemon.process.poll() is None and daemon.stop())
        return daemon

    def target(self, address, method, requests, pids):
        file = self.new_folder() / "requests"
        file.write_bytes(b"".join(struct.pack("<I", len(each)) + each for each in requests))
        return Target(address, method, file, pids)

    def target_of(self, daemon, requests, model="m"):
        encoded = [predict_request(model, inputs).SerializeToString() for inputs in requests]
        return self.target(daemon.address, PREDICT, encoded, [daemon.process.pid])

    def peers(self, model, cores=CORES):
        """Each peer that can run here, by name."""
        started = {}
        for name, start in peers.PEERS.items() if self.with_peers else ():
            try:
                started[name] = peer = self.enter_context(start(model, cores, self.folder))
                print(f"{name} {peer.version}: {peer.settings}")
            except peers.Unavailable as reason:
                print(f"{name} cannot run here: {reason}")
        return started

    def best_of(self, name, settings):
        """The fastest in a short trial, as a contender. Each gives a rate."""
        for measure in settings.values():
            measure(0.3)
        rates = {key: max(measure(1), measure(1)) for key, measure in settings.items()}
        best = max(rates, key=rates.get)
        return {f"{name}, {best}": settings[best]}

    def take_turns(self, contenders, rounds=None):
        """Each contender's results. A first round warms up, and the order changes direction."""
        results = {name: [] for name in contenders}
        for turn in range((rounds or self.rounds) + 1):
            for name in list(contenders)[:: 1 if turn % 2 else -1]:
                result = contenders[name](self.seconds if turn else 1)
                if turn:
                    results[name].append(result)
        return results

    def report(self, title, results, baselines, best=min, chart=False):
        """Prints medians and ranges, and for each baseline the median of the rounds' ratios.

        A baseline is a column's heading, and the contenders of which it takes the best.
        """
        columns = {
            heading: results[best(names, key=lambda name: statistics.median(results[name]))]
            for heading, names in baselines.items()
            if names
        }

        def row(name, values):
            ratios = (
                statistics.median(a / b for a, b in zip(values, base, strict=True))
                for base in columns.values()
            )
            spread = f"{figure(min(values))} to {figure(max(values))}"
            shown = (f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}" for ratio in ratios)
            return name, figure(statistics.median(values)), spread, *shown

        heading = title, "Median", "Range", *(f"÷ {name}" for name in columns)
        print_table(heading, [row(*item) for item in results.items()])
        if chart:
            self.charts[title] = results

    def compare(self, title, contenders, baselines, **options):
        self.report(title, self.take_turns(contenders), baselines, **options)
