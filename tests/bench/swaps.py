"""What a swap costs in time and memory, and what it does to requests."""

import concurrent.futures
import hashlib
import itertools
import os
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch.testing import assert_close

from tests.bench import workloads
from tests.bench.harness import figure, memory, print_table
from tests.bench.serving import one_millisecond
from tests.support.daemon import until
from tests.support.modules import save_holder
from tests.support.paths import BIN, EXAMPLE
from tests.support.relay import Relay
from tests.support.wire import admin_pb

MIB = 1 << 20
FEW_VERSIONS = "retention: {max_versions: 3}\n"


def timed(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def retrain(work):
    """Changes every weight a little, so that no push can reuse a byte."""
    for parameter in work.module.parameters():
        parameter.mul_(1 + random.uniform(0.001, 0.002))
    work.__dict__.pop("answers", None)
    return work


def save_weights(work, file):
    safetensors.torch.save_file(work.module.state_dict(), file)
    os.sync()
    return file


def copy_hash_and_sync(source, target):
    digest, buffer = hashlib.sha256(), memoryview(bytearray(MIB))
    with source.open("rb", buffering=0) as reader, target.open("wb", buffering=0) as writer:
        while size := reader.readinto(buffer):
            digest.update(buffer[:size])
            writer.write(buffer[:size])
        os.fsync(writer.fileno())


def push(bench):
    work = workloads.linear_stack(32, 2048)
    file = bench.folder / "weights.safetensors"

    def copy(_):
        save_weights(work, file)
        (bench.folder / "copy").unlink(missing_ok=True)
        os.sync()
        return timed(copy_hash_and_sync, file, bench.folder / "copy")

    def until_it_serves(change, ask):
        seconds = timed(lambda: (change(), ask()))
        work.check([ask()])
        time.sleep(1.5)  # for whatever it does in the background afterwards
        return seconds

    def pushed(daemon, flags, _):
        retrain(work)
        save_weights(work, file)
        ask = partial(daemon.predict, "m", **work.requests[0])
        return until_it_serves(partial(daemon.ctl, "push", "m", file, *flags), ask)

    def reloaded(peer, _):
        retrain(work)
        work.script.save(bench.folder / "next.pt")
        os.sync()
        ask = partial(peer.predict, work.requests[0])
        return until_it_serves(partial(peer.reload, bench.folder / "next.pt"), ask)

    def rolled_back(daemon, _):
        ask = partial(daemon.predict, "m", **work.requests[0])
        before = ask()
        pushed(daemon, ["--whole"], None)
        seconds = timed(lambda: (daemon.admin.Rollback(admin_pb.RollbackRequest(model="m")), ask()))
        assert_close(ask(), before)
        return seconds

    usual, plain = (
        bench.start(work.save(bench.new_folder() / "m", FEW_VERSIONS + config))
        for config in ("", "optimize: false")
    )
    contenders = {
        "copy, hash and sync": copy,
        "torchd, push": partial(pushed, usual, []),
        "torchd, push, not optimised": partial(pushed, plain, []),
        "torchd, rollback": partial(rolled_back, usual),
    }
    theirs = bench.peers(work.for_peers(bench.new_folder(), 1))
    contenders |= {f"{name}, reload": partial(reloaded, peer) for name, peer in theirs.items()}
    baselines = {"copy": ["copy, hash and sync"], "push": ["torchd, push"]}
    bench.compare("512 MiB until it serves, s", contenders, baselines, chart=True)


def tail(bench):
    """A client on another machine leaves the cores free while it sends."""
    part, rate = admin_pb.UploadStateDictRequest, 2.5e9 / 8

    def after_last_byte(daemon, work, is_sized, _):
        data, sent = safetensors.torch.save(retrain(work).module.state_dict()), []

        def parts():
            yield part(start=part.Start(model="m"))
            yield part(file={"name": "model.safetensors", "size": len(data) * is_sized})
            start = time.perf_counter()
            for at in range(0, len(data), MIB):
                time.sleep(max(0, start + at / rate - time.perf_counter()))
                yield part(data=data[at : at + MIB])
            sent.append(time.perf_counter())

        time.sleep(1.5)
        daemon.admin.UploadStateDict(parts())
        seconds = time.perf_counter() - sent[0]
        work.check(work.ask(daemon))
        return seconds

    for title, make in workloads.large_models(bench.scale).items():
        work = make()
        daemon = bench.start(work.save(bench.new_folder() / "m", f"{FEW_VERSIONS}keep_warm: 0"))
        # The daemon cannot read a file early unless it is told the file's size.
        contenders = {
            name: partial(after_last_byte, daemon, work, is_sized)
            for name, is_sized in {"packed as it arrives": True, "packed afterwards": False}.items()
        }
        heading = f"{title} at 2.5 Gbit/s: from the last byte until it serves, s"
        bench.compare(heading, contenders, {"afterwards": ["packed afterwards"]})
        daemon.stop()


def write_swaps(work, folder):
    """Wholly new weights, and new values for 1% of them. Each has more files than are kept."""
    whole = [save_weights(retrain(work), folder / f"{i}.safetensors") for i in range(4)]
    changed, small = work.change_one_percent(), [folder / f"part-{i}" for i in range(8)]
    for file in small:
        safetensors.torch.save_file({k: v.mul_(1.001) for k, v in changed.items()}, file)
    return whole, small


class Swapper:
    """Pushes files back to back, from a client that yields the cores as if it were remote.

    The client stays alive, since merely starting processes beside the daemon raises its p99.
    """

    def __init__(self, bench, daemon, model, files, *flags):
        self.daemon, self.model, self.files = daemon, model, itertools.cycle(files)
        pusher = sys.executable, Path(__file__).with_name("pusher.py"), daemon.address, model
        command = "chrt", "--idle", "0", *pusher, *flags
        pipe = subprocess.PIPE
        self.client = bench.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        )
        self.swap()

    def swap(self):
        print(next(self.files), file=self.client.stdin, flush=True)
        assert self.client.stdout.readline(), "the push failed"

    def during(self, measure):
        """What `measure` gives, and the time of each swap that began meanwhile."""
        times = []
        with concurrent.futures.ThreadPoolExecutor() as pool:
            result = pool.submit(measure)
            while not result.done():
                times.append(timed(self.swap))
        return result.result(), times


def disturb(bench, title, path, work, swapped, whole, small):
    """`work` is served as "m". Root's daemon is measured with and without its privilege."""
    commands = {"swaps": ()}
    if os.geteuid() == 0 and bench.scale == 1:
        commands["swaps, without CAP_SYS_NICE"] = "setpriv", "--bounding-set", "-sys_nice"
    pairs, states = {}, bench.new_folder()
    for i, (name, wrapper) in enumerate(commands.items()):
        daemon = bench.start(path, state=states / str(i), command=(*wrapper, BIN / "torchd"))
        work.check(work.ask(daemon))
        pairs[name] = bench.target_of(daemon, work.requests), Swapper(bench, daemon, swapped, whole)
    target, swapper = pairs["swaps"]
    pairs["1% swaps"] = target, Swapper(bench, swapper.daemon, swapped, small, "--partial")
    time.sleep(3 * bench.scale)
    rate = max(target.load(bench.seconds, in_flight=32).rate for _ in range(2)) / 2
    times = {"idle": []} | {f"the slowest of the {name}": [] for name in pairs}

    def without_swaps(seconds):
        times["idle"].append(timed(swapper.swap))
        time.sleep(2 * bench.scale)
        return target.load(3 * seconds, rate=rate).p99

    def with_swaps(name, seconds):
        seconds *= 3 if name == "1% swaps" else 3 * bench.scale  # to cover a whole swap
        outcome, taken = pairs[name][1].during(partial(pairs[name][0].load, seconds, rate=rate))
        times[f"the slowest of the {name}"].append(max(taken))
        time.sleep(2)
        return outcome.p99

    def beside_a_loop(seconds):
        """The least that any work on these cores can cost."""
        with subprocess.Popen(("chrt", "--idle", "0", "sh", "-c", "while :; do :; done")) as loop:
            try:
                return target.load(3 * seconds, rate=rate).p99
            finally:
                loop.kill()

    contenders = {"no swaps": without_swaps, "only a loop at idle priority": beside_a_loop}
    contenders |= {name: partial(with_swaps, name) for name in pairs}
    bench.compare(f"{title}, {rate:.0f} a second: p99, ms", contenders, {"no swaps": ["no swaps"]})
    bench.report("One swap, s", {name: t[1:] for name, t in times.items()}, {"idle": ["idle"]})
    if bench.scale == 1:
        print(f"\nAt full load, one swap took {figure(swap_at_full_load(target, swapper))} s.")
    for daemon in {each.daemon for _, each in pairs.values()}:
        daemon.stop()
    bench.remove(states, path, whole[0].parent)


def swap_at_full_load(target, swapper):
    def swap():
        os.nice(10)  # for this thread and its children
        time.sleep(0.5)
        return timed(swapper.daemon.ctl, "push", swapper.model, next(swapper.files))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        seconds = pool.submit(swap)
        while not seconds.done():
            target.load(5, in_flight=32)
    return seconds.result()


def interference(bench):
    light = one_millisecond(bench)
    for name, make in workloads.large_models(bench.scale).items():
        models, large = bench.new_folder(), make()
        light.save(models / "m")
        large.save(models / "large", f"{FEW_VERSIONS}keep_warm: {int(bench.scale == 1)}")
        title = f"A 1 ms model beside swaps of {name}, {large.size() >> 20:,} MiB"
        files = write_swaps(large, bench.new_folder())
        del large
        disturb(bench, title, models, light, "large", *files)

    if bench.scale == 1:
        work = workloads.minilm()
        folder = work.save(bench.new_folder() / "m", FEW_VERSIONS + "batching: {}")
        files = write_swaps(workloads.minilm(), bench.new_folder())
        disturb(bench, "MiniLM during its own swaps", folder, work, "m", *files)


def settled_memory(daemon):
    until(lambda: len(daemon.ctl("memory")["versions"]) == 1)
    time.sleep(1.5)  # freed memory goes back about once a second
    return memory(daemon)


def footprint(bench):
    idle = bench.start(EXAMPLE / "digits", "--workers", 8)
    idle.predict("digits", x=torch.zeros(1, 64))
    base, resident_base = settled_memory(idle), memory(idle, "VmRSS", "status")
    idle.stop()
    work = workloads.linear_stack(32, 2048)
    size, rows = sum(parameter.nbytes for parameter in work.module.parameters()), []
    for name, config in (("not optimised", "optimize: false"), ("optimised", "")):
        folder = work.save(bench.new_folder() / "m", f"{FEW_VERSIONS}keep_warm: 0\n{config}")
        daemon = bench.start(folder, "--workers", 8)
        target = bench.target_of(daemon, work.requests)
        target.load(1, in_flight=32)
        serving = settled_memory(daemon) - base
        Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")  # forgets the peak
        for _ in range(5):
            retrain(work)
            daemon.ctl("push", "m", save_weights(work, bench.folder / "weights.safetensors"))
            target.load(0.5, in_flight=32)
        work.check(work.ask(daemon))
        peak = memory(daemon, "VmHWM", "status") - resident_base
        parts = serving, peak, settled_memory(daemon) - base
        rows.append((name, *(f"{part / size:.2f}" for part in parts)))
        daemon.stop()
    heading = "Memory above the idle daemon ÷ 512 MiB of weights"
    print_table((heading, "Serving", "Peak in a swap", "After 5 swaps"), rows)


def delta(bench):
    layers = {f"layer{i}": torch.randn(640, 1024) for i in range(100)}
    tensors = layers | {"table": torch.randn(67_072, 1024)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    daemon = bench.start(save_holder(bench.folder / "m", tensors))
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
