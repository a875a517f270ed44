"""Models of many kinds, served by torchd over gRPC, beside runtimes that are called in-process."""

import contextlib
import json
import statistics
import time
from functools import partial

import numpy

from tests.bench import peers, zoo
from tests.bench.harness import CORES, cpu_seconds, figure, print_table
from tests.support.daemon import until

MEASURES = "CPU per request", "Throughput", "Lone latency"


def serve(bench, work, config="", samples=1):
    """The first requests are the config's samples."""
    folder, files = work.save(bench.new_folder() / "m"), []
    for index, request in enumerate(work.requests[:samples]):
        files.append({name: f"{name}{index}.npy" for name in request})
        for name, value in request.items():
            numpy.save(folder / files[-1][name], value.numpy())
    (folder / "torchd.yaml").write_text(f"samples: {json.dumps(files)}\n{config}")
    daemon = bench.start(folder, ready=False)
    # Choosing the layers for a lower precision can take over a minute.
    until(lambda: (info := daemon.info("m")) and (info.current_version or info.problem), 600)
    return daemon


def served_under_load(target, seconds):
    before = cpu_seconds(target.pids)
    loaded = target.load(seconds, in_flight=2 * len(CORES))
    cpu = (cpu_seconds(target.pids) - before) / loaded.answered * 1e3
    return peers.Speed(loaded.rate, cpu, loaded.p50)


def served_alone(target, seconds):
    return target.load(seconds / 2, in_flight=1).p50


def called_alone(runtime, seconds):
    return runtime.measure(seconds / 2, 1, len(CORES)).p50


def start_runtimes(bench, stack, work, precision, names=peers.RUNTIMES):
    started = {}
    for name in names if bench.with_peers else ():
        try:
            runtime = peers.Runtime(name, work, precision, CORES, bench.folder)
            started[name] = stack.enter_context(runtime)
        except peers.Unavailable as reason:
            print(f"{name} cannot run it in {precision}: {reason}")
    return started


def advantage(ours, theirs):
    """How many times as fast we are, in each measure: the median of the rounds' ratios."""
    pairs = list(zip(ours, theirs, strict=True))
    return (
        statistics.median(b.cpu / a.cpu for a, b in pairs),
        statistics.median(a.rate / b.rate for a, b in pairs),
        statistics.median(b.p50 / a.p50 for a, b in pairs),
    )


def compare(bench, work):
    """CPU milliseconds by contender, and our advantage over the best peer in each measure."""
    with contextlib.ExitStack() as stack:
        daemons = {"torchd": serve(bench, work), "plain": serve(bench, work, "optimize: false")}
        alone, loaded = {}, {}
        for name, daemon in daemons.items():
            stack.callback(daemon.stop)
            assert work.error_of(work.ask(daemon)) < 1e-4
            target = bench.target_of(daemon, work.requests)
            alone[name] = partial(served_alone, target)
            loaded[name] = partial(served_under_load, target)
        runtimes = start_runtimes(bench, stack, work, "fp32")
        for name, runtime in runtimes.items():
            assert work.error_of(runtime.answers) < 1e-3, name
            alone[name] = partial(called_alone, runtime)
            loaded[name] = partial(runtime.measure, loops=len(CORES), threads=1)
        time.sleep(2)  # after overlapping requests, the daemon waits that long to lend its cores
        latencies = bench.take_turns(alone)
        results = {
            name: [
                each._replace(p50=p50) for each, p50 in zip(speeds, latencies[name], strict=True)
            ]
            for name, speeds in bench.take_turns(loaded).items()
        }
    over = [advantage(results["torchd"], results[name]) for name in runtimes or ["plain"]]
    cpu = {name: statistics.median(each.cpu for each in speeds) for name, speeds in results.items()}
    return cpu, [min(ratios) for ratios in zip(*over, strict=True)]


def runtimes(bench):
    contenders = "torchd", "plain", *peers.RUNTIMES
    rows, ratios = [], []
    for title, make in bench.chosen(zoo.MODELS):
        cpu, over_best = compare(bench, make())
        ratios.append(over_best)
        times = (figure(cpu[name]) if name in cpu else "" for name in contenders)
        rows.append((title, *times, *(f"{ratio:.2f}" for ratio in over_best)))
        print(*rows[-1], sep="  ", flush=True)
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
        summaries = (f"{summary(column):.2f}" for column in zip(*ratios, strict=True))
        rows.append((title, *("" for _ in contenders), *summaries))
    speeds = (f"{measure} ÷ the faster peer's" for measure in MEASURES)
    print_table(("F32", *(f"{name}, CPU ms" for name in contenders), *speeds), rows)
