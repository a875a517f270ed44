"""What a change costs beside what it changes, in time, disk, memory and traffic."""

import hashlib
import itertools
import os
import random
import statistics
import time
from functools import partial

import safetensors.torch
import torch

import torchd
from tests.bench import workloads
from tests.bench.harness import figure, memory, print_table
from tests.bench.swaps import FEW_VERSIONS, copy_hash_and_sync, retrain, save_weights, timed
from tests.support.daemon import until
from tests.support.fleet import Fleet
from tests.support.paths import EXAMPLE
from tests.support.s3 import S3, Proxy


def sha256(file):
    with file.open("rb", buffering=0) as opened:
        hashlib.file_digest(opened, "sha256")


def files_in(folder):
    return {file: file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def settle(daemon):
    """Waits for the work that a change leaves for later."""
    until(lambda: all(each["held_by"] != ["requests"] for each in daemon.ctl("memory")["versions"]))
    time.sleep(1.5)
    daemon.versions("m")
    os.sync()


class Changes:
    """The ways to change a served model. Each method makes ready, and returns the change."""

    def __init__(self, work, daemon, folder, scratch):
        self.work, self.daemon, self.folder = work, daemon, folder
        self.file = scratch / "weights.safetensors"

    def whole(self):
        return partial(self.daemon.ctl, "push", "m", save_weights(retrain(self.work), self.file))

    def partial(self):
        safetensors.torch.save_file(self.work.change_one_percent(), self.file)
        return partial(self.daemon.ctl, "push", "m", self.file, "--partial")

    def from_file(self):
        self.work.change_one_percent()
        return partial(self.daemon.ctl, "push", "m", save_weights(self.work, self.file))

    def from_python(self):
        self.work.change_one_percent()
        client = torchd.Client(self.daemon.address)
        return lambda: (client.push("m", self.work.module.state_dict()), client.close())

    def in_folder(self):
        self.work.change_one_percent()
        save_weights(self.work, self.file)
        before = self.daemon.info("m").current_version

        def change():
            self.file.rename(self.folder / "model.safetensors")
            until(lambda: self.daemon.info("m").current_version > before)

        return change


def measure_changes(bench, title, work, idle):
    folder, state = bench.new_folder() / "m", bench.new_folder()
    work.save(folder, f"{FEW_VERSIONS}keep_warm: 0")
    daemon = bench.start(folder, "--poll-interval", "10ms", state=state)
    changes, size = Changes(work, daemon, folder, bench.folder), work.size()
    costs = {}

    def run(name, prepare, _):
        change = prepare()
        settle(daemon)
        files, before = files_in(state), memory(daemon)
        # Keeps the version before the change in memory, so that the growth can be seen.
        daemon.ctl("label", "m", "before", daemon.info("m").current_version)
        daemon.reset_peak_memory()
        seconds = timed(change)
        peak = daemon.status("VmHWM") - idle
        work.check(work.ask(daemon))
        settle(daemon)
        added = sum(size for file, size in files_in(state).items() if file not in files)
        costs.setdefault(name, []).append((added, memory(daemon) - before, peak))
        daemon.ctl("label", "m", "before", "--remove")
        return seconds

    def baseline(action, _):
        save_weights(work, changes.file)
        seconds = timed(action, changes.file)
        (bench.folder / "copy").unlink(missing_ok=True)
        return seconds

    ways = {
        "wholly new": changes.whole,
        "1%, --partial": changes.partial,
        "1%, the whole file": changes.from_file,
        "1%, the whole state dict": changes.from_python,
        "1%, found in the folder": changes.in_folder,
    }
    contenders = {
        "SHA-256": partial(baseline, sha256),
        "copy, hash and sync": partial(
            baseline, partial(copy_hash_and_sync, target=bench.folder / "copy")
        ),
    } | {name: partial(run, name, prepare) for name, prepare in ways.items()}
    baselines = {name: [name] for name in ("SHA-256", "copy, hash and sync", "wholly new")}
    bench.compare(f"{title}, {size >> 20:,} MiB: until it serves, s", contenders, baselines)
    print_table(
        ("÷ the weights", "More disk", "More memory", "Peak memory"),
        [
            (
                name,
                *(f"{statistics.median(part) / size:.3f}" for part in zip(*rows[1:], strict=True)),
            )
            for name, rows in costs.items()
        ],
    )
    daemon.stop()
    bench.remove(folder, state)


def idle_memory(bench):
    daemon = bench.start(EXAMPLE / "digits")
    daemon.predict("digits", x=torch.zeros(1, 64))
    resident = daemon.status("VmRSS")
    daemon.stop()
    return resident


def changes(bench):
    for title, make in workloads.large_models(bench.scale).items():
        measure_changes(bench, title, make(), idle_memory(bench))


def fleet_changes(bench):
    s3, rows = bench.enter_context(S3(bench.new_folder())), []
    for title, make in workloads.large_models(bench.scale).items():
        work = make()
        folder = work.save(bench.new_folder() / "m", f"{FEW_VERSIONS}keep_warm: 0")
        with Proxy(s3) as proxy, Fleet(s3) as fleet:
            members = [fleet.add(folder, through=proxy), *(fleet.add(through=proxy) for _ in "bc")]
            ways, moved = Changes(work, members[0], folder, bench.folder), []
            for prepare in (ways.whole, ways.partial, ways.from_file, ways.from_python):
                before = proxy.file_bytes
                prepare()()
                fleet.until_all_serve("m", members[0].info("m").current_version)
                work.check(work.ask(members[-1]))
                moved.append(proxy.file_bytes - before)
        rows.append(
            (title, f"{moved[0] >> 20:,} MiB", *(f"{each / moved[0]:.2%}" for each in moved[1:]))
        )
    heading = "To and from the bucket of three members", "Wholly new"
    print_table((*heading, "1%, --partial", "1%, the whole file", "1%, the whole state dict"), rows)


def creep(bench):
    for title, make in workloads.large_models(bench.scale).items():
        measure_creep(bench, title, make())


def measure_creep(bench, title, work):
    """Each swap replaces random weights and one random bias."""
    folder, state = work.save(bench.new_folder() / "m"), bench.new_folder()
    daemon, rows, done = bench.start(folder, state=state), [], 0
    work.check(work.ask(daemon))
    biases = [name for name in work.module.state_dict() if name.endswith("bias")]

    def swap():
        bias = random.choice(biases)
        changed = work.change_one_percent() | {bias: work.module.get_parameter(bias).add_(0.001)}
        return timed(daemon.push, "m", safetensors.torch.save(changed), partial=True)

    def pull():
        settle(daemon)
        return timed(daemon.ctl, "pull", "m", "-o", bench.folder / "pulled.safetensors")

    for count in (30, 300, 1000):
        swaps = [swap() for _ in itertools.repeat(None, count - done)][-20:]
        done, pulls, restarts = count, [pull() for _ in range(3)], []
        for _ in range(3):
            daemon.stop()
            start = time.perf_counter()
            daemon = bench.start(folder, state=state)
            restarts.append(time.perf_counter() - start)
        work.check(work.ask(daemon))
        times = (figure(1000 * statistics.median(each)) for each in (swaps, pulls, restarts))
        rows.append((f"{count:,}", *times, f"{sum(files_in(state).values()) / work.size():.2f}"))
    heading = f"{title}, after swaps", "Swap, ms", "Pull, ms", "Restart, ms", "Disk ÷ the weights"
    print_table(heading, rows)
    daemon.stop()
    bench.remove(folder, state)
