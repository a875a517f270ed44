"""How time and memory grow when something is ten times as large."""

import concurrent.futures
import resource
import shutil
import time

import safetensors.torch
import torch
import transformers

from tests.bench import workloads
from tests.bench.harness import cpu_seconds, figure, memory, print_table
from tests.bench.swaps import MIB, retrain, save_weights, timed
from tests.support.daemon import until
from tests.support.paths import EXAMPLE


def started(bench, path):
    start = time.perf_counter()
    daemon = bench.start(path, ready=False)
    until(lambda: " ready" in daemon.log() or daemon.process.poll() is not None, timeout=600)
    return daemon, time.perf_counter() - start


def checkpoint(bench, size):
    """A built-in BERT of 48 MiB layers, so that no file need hold a module of that size."""
    folder = bench.new_folder() / "m"
    widths = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.BertConfig(num_hidden_layers=11 * size, vocab_size=8, **widths)
    config.save_pretrained(folder)
    (folder / "torchd.yaml").write_text("keep_warm: 0")
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in transformers.BertModel(config).state_dict().items()}

    def save(file):
        weights = {name: torch.empty(shape).uniform_(-0.1, 0.1) for name, shape in shapes.items()}
        safetensors.torch.save_file(weights, file)
        return file

    save(folder / "model.safetensors")
    trained = save(folder.parent / "next.safetensors")  # now, while the memory is free
    daemon, start = started(bench, folder)
    held = memory(daemon)
    push = timed(daemon.ctl, "push", "m", trained)
    assert daemon.predict("m", input_ids=torch.tensor([[1, 2]]))["pooler_output"].isfinite().all()
    daemon.stop()
    shutil.rmtree(folder.parent)
    return {"start, s": start, "push, s": push, "memory, MiB": held / MIB}


def tensors(bench, size):
    work = workloads.linear_stack(500 * size, 16)
    folder = work.save(bench.new_folder() / "m")
    daemon, start = started(bench, folder)
    held = memory(daemon)
    retrain(work)
    push = timed(daemon.ctl, "push", "m", save_weights(work, bench.folder / "weights.safetensors"))
    work.check(work.ask(daemon))
    daemon.stop()
    own = timed(torch.jit.load, folder / "model.pt")
    starts = {"start, s": start, "torch.jit.load, s": own, "the rest of the start, s": start - own}
    return starts | {"push, s": push, "memory, MiB": held / MIB}


def models(bench, size):
    folder = bench.new_folder()
    for i in range(20 * size):
        shutil.copytree(EXAMPLE / "digits", folder / f"m{i}")
    daemon, start = started(bench, folder)
    work = workloads.digits()
    for i in range(20 * size):
        assert daemon.predict(f"m{i}", **work.requests[0]).keys() == work.answers[0].keys()
    scrape = min(timed(daemon.get, "/metrics", daemon.metrics_address) for _ in range(5))
    held = memory(daemon)
    daemon.stop()
    return {"start, s": start, "scrape, ms": scrape * 1e3, "memory, MiB": held / MIB}


def connections(bench, size):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    daemon = bench.start(EXAMPLE / "digits")
    target = bench.target_of(daemon, workloads.digits().requests, "digits")
    before, held = cpu_seconds(target.pids), 0
    with concurrent.futures.ThreadPoolExecutor() as pool:
        load = pool.submit(target.load, bench.seconds, connections=100 * size, in_flight=100 * size)
        while not load.done():
            held = max(held, memory(daemon))
            time.sleep(0.2)
    cost = (cpu_seconds(target.pids) - before) / load.result().answered * 1e6
    daemon.stop()
    return {"CPU per request, µs": cost, "memory, MiB": held / MIB}


def scale(bench):
    rows = []
    growths = {
        "0.55 to 5.5 GB of weights": checkpoint,
        "1,000 to 10,000 tensors": tensors,
        "20 to 200 models": models,
        "100 to 1,000 connections": connections,
    }
    for name, measure in bench.chosen(growths):
        small, large = measure(bench, 1), measure(bench, 10)
        for key, value in small.items():
            ratio = f"{large[key] / value:.1f}"
            rows.append((f"{name}: {key}", figure(value), figure(large[key]), ratio))
    print_table(("Ten times the size", "Small", "Large", "Ratio"), rows)
