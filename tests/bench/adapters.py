"""A thousand LoRA adapters of all-MiniLM-L6-v2, each with a label."""

import shutil
import statistics
import time
from functools import partial

import safetensors.torch
import torch
from torch.testing import assert_close

import torchd
from tests.bench import workloads
from tests.bench.changes import files_in, settle
from tests.bench.harness import CORES, PREDICT, figure, memory, print_table
from tests.bench.swaps import timed
from tests.support.adapters import save_adapter, with_adapter
from tests.support.wire import outputs_of, predict_request

WEIGHTS = "adapter_model.safetensors"


def write_adapters(base, folder, count):
    """Rank 8 on the queries and values, which is PEFT's default."""
    first = save_adapter(base, folder / "0", size=0.02, r=8)
    tensors = safetensors.torch.load_file(first / WEIGHTS)
    for number in range(1, count):
        shutil.copytree(first, folder / str(number))
        other = {name: torch.randn_like(tensor) * 0.02 for name, tensor in tensors.items()}
        safetensors.torch.save_file(other, folder / str(number) / WEIGHTS)
    return [folder / str(number) for number in range(count)]


def push_all(daemon, folders):
    with torchd.Client(daemon.address) as client:
        return [
            timed(client.push, "m", folder, stage=True, labels=f"c{folder.name}")
            for folder in folders
        ]


def adapters(bench):
    work = workloads.minilm()
    base = work.module.model
    folders = write_adapters(base, bench.new_folder(), 1000)
    model, state = work.save(bench.new_folder() / "m", built_in=True), bench.new_folder()

    def restart():
        start = time.perf_counter()
        daemon = bench.start(model, state=state)
        return daemon, time.perf_counter() - start

    def footprint():
        seconds = []
        for _ in range(bench.rounds):
            (started := restart())[0].stop()
            seconds.append(started[1])
        return statistics.median(seconds), sum(files_in(state).values())

    restart()[0].stop()
    restart_of_base, disk_of_base = footprint()
    daemon = restart()[0]
    work.ask(daemon)
    settle(daemon)
    before = memory(daemon)
    pushes = push_all(daemon, folders)
    for folder in folders:
        reply = daemon.call("m", work.requests[0], label=f"c{folder.name}").result()
    assert_close(
        outputs_of(reply),
        dict(with_adapter(base, folder)(**work.requests[0])),
        rtol=1e-4,
        atol=1e-4,
    )
    settle(daemon)
    grown = memory(daemon) - before
    daemon.stop()
    restart_with_all, disk = footprint()

    other = bench.start(model)
    with torchd.Client(other.address) as client:
        file, whole = bench.folder / "base.safetensors", []
        for _ in range(bench.rounds):
            safetensors.torch.save_file(
                {k: v + torch.rand(()) * 1e-4 for k, v in base.state_dict().items()}, file
            )
            whole.append(timed(client.push, "m", file))
    other.stop()

    own = sum((folder / WEIGHTS).stat().st_size for folder in folders)
    early, late, whole = map(statistics.median, (pushes[5:25], pushes[-20:], whole))
    print_table(
        ("1,000 adapters", "Figure", "Ratio"),
        [
            ("More memory, ÷ the adapters' files", f"{grown >> 20} MiB", f"{grown / own:.2f}"),
            (
                "More disk, ÷ the adapters' files",
                f"{(disk - disk_of_base) >> 20} MiB",
                f"{(disk - disk_of_base) / own:.2f}",
            ),
            ("The 1,000th push, ÷ the 10th", f"{figure(1000 * late)} ms", f"{late / early:.2f}"),
            ("The 1,000th push, ÷ the base's", f"{figure(1000 * whole)} ms", f"{late / whole:.3f}"),
            (
                "A restart, ÷ the base's",
                f"{figure(restart_with_all)} s",
                f"{restart_with_all / restart_of_base:.2f}",
            ),
        ],
    )
    measure_throughput(bench, work, folders[:100])


def measure_throughput(bench, work, folders):
    labels = [f"c{folder.name}" for folder in folders]
    # The counts have no common factor, so each adapter meets each length.
    pairs = [(labels[i % len(labels)], work.requests[i % len(work.requests)]) for i in range(2000)]

    def rate(target, seconds):
        return target.load(seconds, in_flight=32).rate

    contenders = {}
    for name, config in (("", ""), (", batched", "batching: {}")):
        daemon = bench.start(work.save(bench.new_folder() / "m", config, built_in=True))
        push_all(daemon, folders)
        for title, is_spread in (("the base", False), ("100 adapters", True)):
            requests = [
                predict_request("m", inputs, label=label * is_spread).SerializeToString()
                for label, inputs in pairs
            ]
            target = bench.target(daemon.address, PREDICT, requests, [daemon.process.pid])
            contenders[title + name] = partial(rate, target)

    model = with_adapter(work.module.model, folders[0])
    for label, folder in zip(labels, folders, strict=True):
        model.load_adapter(folder, label)

    def in_process(threads, seconds):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        with torch.inference_mode():
            for count, (label, inputs) in enumerate(pairs, 1):
                model.set_adapter(label, inference_mode=True)
                model(**inputs)
                if (elapsed := time.perf_counter() - start) > seconds or count == len(pairs):
                    torch.set_num_threads(1)
                    return count / elapsed

    contenders["peft, set_adapter"] = partial(in_process, len(CORES))
    baselines = {name: [name] for name in ("the base", "the base, batched", "peft, set_adapter")}
    bench.compare("MiniLM, 8 to 128 tokens: requests a second", contenders, baselines, best=max)
