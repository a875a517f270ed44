"""The cost, throughput and latency of requests."""

import concurrent.futures
import subprocess
from functools import partial

from tests.bench import peers, workloads
from tests.bench.harness import CORES, PREDICT, cpu_seconds, figure, on, print_table, run
from tests.support.paths import BIN
from tests.support.wire import predict_request

SPLITS = {  # of the cores, into loops and threads
    "a loop on each core": (len(CORES), 1),
    "one loop on all cores": (1, len(CORES)),
}


def serve(bench, work, config="", built_in=False, cores=CORES):
    daemon = bench.start(work.save(bench.new_folder() / "m", config, built_in), cores=cores)
    work.check(work.ask(daemon))
    return bench.target_of(daemon, work.requests)


def one_millisecond(bench):
    """A model whose run takes about that long on this machine."""
    rows = 64
    for _ in range(2):
        work = workloads.brief(rows)
        daemon = bench.start(work.save(bench.new_folder() / "m"), "--workers", 1, "--threads", 1)
        rate = bench.target_of(daemon, work.requests).load(1, in_flight=4).rate
        rows = round(rows * rate / 1000)
        daemon.stop()
    return workloads.brief(rows)


def serve_by_peers(bench, work, max_batch, cores=CORES, in_flight=1, client_cores=CORES):
    targets = {}
    for name, peer in bench.peers(work.for_peers(bench.new_folder(), max_batch), cores).items():
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            work.check(pool.map(peer.predict, work.requests[: workloads.CHECKED]))
        encoded = map(peer.encode, work.requests)
        targets[name] = bench.target(peer.address, peer.method, encoded, peer.pids())
        # A JVM is still compiling itself for some seconds.
        targets[name].load(10 if name == "TorchServe" else 1, client_cores, in_flight=in_flight)
    return targets


def tiny(bench):
    server_cores, client_cores = CORES[:1], CORES[1:] or CORES
    work = workloads.digits()
    echo = subprocess.Popen(
        [BIN / "bench_echo"], stdout=subprocess.PIPE, preexec_fn=on(server_cores)
    )
    bench.callback(echo.kill)
    request = predict_request("m", work.requests[0]).SerializeToString()
    address = f"127.0.0.1:{int(echo.stdout.readline())}"
    samples = f"samples: [{{x: {work.requests[0]['x'].tolist()}}}]\n"
    targets = {"bare gRPC echo": bench.target(address, PREDICT, [request], [echo.pid])}
    theirs = {}
    for batch, suffix in ((1, ""), (64, ", batching")):
        config = f"{samples}batching: {{max_size: {batch}}}"
        targets[f"torchd{suffix}"] = serve(bench, work, config, cores=server_cores)
        for name, target in serve_by_peers(
            bench, work, batch, server_cores, 64, client_cores
        ).items():
            theirs[name + suffix] = target

    def cost(target, seconds):
        before = cpu_seconds(target.pids)
        answered = target.load(seconds, client_cores, in_flight=64).answered
        return (cpu_seconds(target.pids) - before) / answered * 1e6

    bench.compare(
        "Digits: server CPU per request, µs",
        {name: partial(cost, target) for name, target in (targets | theirs).items()},
        {
            "echo": ["bare gRPC echo"],
            "best peer": list(theirs),
            "best peer not batching": [name for name in theirs if "batching" not in name],
        },
        chart=True,
    )


def onnx_runtime(bench, work, check=None):
    if not bench.with_peers:
        return {}
    model = work.for_peers(bench.new_folder(), 8)
    try:
        onnx = peers.onnx_runtime(work.module, model, work.requests, CORES, bench.folder)
    except peers.Unavailable as reason:
        print(f"ONNX Runtime cannot run here: {reason}")
        return {}
    (check or work.check)(bench.enter_context(onnx).answers())
    print(f"ONNX Runtime {onnx.version}")
    settings = {
        f"batches of {rows}, {name}": partial(onnx.rate, rows=rows, loops=loops, threads=threads)
        for rows in (1, 4)
        for name, (loops, threads) in SPLITS.items()
    }
    return bench.best_of("ONNX Runtime in-process", settings)


def script_loop(bench, work):
    folder = bench.new_folder()
    work.script.save(folder / "model.pt")
    (folder / "request").write_bytes(predict_request("m", work.requests[0]).SerializeToString())

    def loop(rows, split, seconds):
        return run("bench_loop", folder / "model.pt", folder / "request", rows, *split, seconds)[0]

    settings = {
        f"batches of {rows}, {name}": partial(loop, rows, split)
        for rows in (1, 4, 16)
        for name, split in SPLITS.items()
    }
    return bench.best_of("TorchScript in-process", settings)


def rates(targets, in_flight=32):
    def rate(target, seconds):
        return target.load(seconds, in_flight=in_flight).rate

    return {name: partial(rate, target) for name, target in targets.items()}


def throughput(bench, title, work, batching, limits):
    ours = {
        "torchd, TorchScript": serve(bench, work, batching),
        "torchd, built-in": serve(bench, work, batching, built_in=True),
        "torchd, TorchScript, no batching": serve(bench, work),
        "torchd, TorchScript, not optimised": serve(bench, work, f"{batching}\noptimize: false"),
    }
    theirs = serve_by_peers(bench, work, 8, in_flight=32)
    contenders = {name: measure for limit in limits.values() for name, measure in limit.items()}
    bench.compare(
        f"{title}: requests per second",
        rates(ours) | contenders | rates(theirs),
        {name: list(limit) for name, limit in limits.items()} | {"best peer": list(theirs)},
        best=max,
        chart=True,
    )


def resnet(bench):
    work = workloads.resnet()
    limits = {"TorchScript": script_loop(bench, work), "ONNX Runtime": onnx_runtime(bench, work)}
    throughput(bench, "ResNet-18", work, "batching: {max_size: 4}", limits)


def minilm(bench):
    work = workloads.minilm()
    limits = {"ONNX Runtime": onnx_runtime(bench, work)}
    throughput(bench, "MiniLM", work, "batching: {max_size: 8}", limits)


def latency(bench):
    def p50(target, seconds):
        return target.load(seconds, in_flight=1).p50

    for title, work in (("ResNet-18", workloads.resnet()), ("MiniLM", workloads.minilm())):
        theirs = serve_by_peers(bench, work, 1)
        targets = {"torchd": serve(bench, work)} | theirs
        bench.compare(
            f"{title}, one in flight: p50, ms",
            {name: partial(p50, target) for name, target in targets.items()},
            {"best peer": list(theirs)},
            chart=True,
        )


def flood(bench):
    heavy, light = workloads.resnet(), one_millisecond(bench)
    rows = []
    for name, config in (("no limit", ""), ("max_workers: 1", "max_workers: 1")):
        models = bench.new_folder()
        heavy.save(models / "flooded", f"max_queue: 64\n{config}")
        light.save(models / "m")
        daemon = bench.start(models)
        light.check(light.ask(daemon))
        flooded = bench.target_of(daemon, heavy.requests, "flooded")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            excess = pool.submit(flooded.load, 3 * bench.seconds + 1, may_fail=True, rate=500)
            other = bench.target_of(daemon, light.requests).load(3 * bench.seconds, rate=100)
        rows.append((name, f"{excess.result().rate:.0f}", f"{other.p50:.1f}", f"{other.p99:.1f}"))
    heading = "ResNet-18 flooded with 500 a second", "Its answers a second"
    print_table((*heading, "A 1 ms model's p50, ms", "Its p99, ms"), rows)


def overload(bench):
    """The client has a core of its own, as sending ten times the requests takes much of one."""
    server_cores, client_cores = CORES[:1], CORES[1:] or CORES
    work = workloads.resnet()
    daemon = bench.start(work.save(bench.new_folder() / "m"), cores=server_cores)
    work.check(work.ask(daemon))
    target = bench.target_of(daemon, work.requests)
    capacity = target.load(bench.seconds, client_cores, in_flight=8).rate
    duration, details = 5 * bench.seconds, {}

    def goodput(name, seconds, **options):
        resident = daemon.reset_peak_memory()
        outcome = target.load(5 * seconds, client_cores, may_fail=True, **options)
        details[name] = outcome, daemon.status("VmHWM") - resident
        return outcome.rate

    loads = {
        "8 in flight": {"in_flight": 8},
        "10 times that, 1 s deadline": {"rate": 10 * capacity, "deadline": 1},
        "10 times that, 2 min deadline": {"rate": 10 * capacity},
    }
    contenders = {name: partial(goodput, name, **options) for name, options in loads.items()}
    bench.compare(
        "ResNet-18 on one core: answers in time, per second", contenders, {"peak": ["8 in flight"]}
    )
    rows = [
        (
            name,
            *map(
                figure,
                (
                    each.answered,
                    each.refused,
                    each.failed - each.refused,
                    each.refused_p99,
                    grown / 2**20,
                ),
            ),
        )
        for name, (each, grown) in details.items()
    ]
    print_table(
        (
            f"The last {duration:.0f} s",
            "Answered",
            "Refused",
            "Expired",
            "A refusal's p99, ms",
            "Memory grew, MiB",
        ),
        rows,
    )
