"""Kills the daemon at random moments of pushes, rollbacks, clean-ups and its own start."""

import concurrent.futures
import contextlib
import itertools
import json
import random
import subprocess
import time
from collections import Counter

import grpc
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support.checks import contents_of
from tests.support.daemon import Daemon, until, with_any_ports
from tests.support.files import write
from tests.support.modules import save_holder
from tests.support.paths import BIN
from tests.support.wire import admin_pb


def weights(value):
    """Later parts change less often, so versions share blobs, and blobs get compacted."""
    return {
        f"part{i}": torch.full((1 << 17,), float(int(value) >> i << i)) + i / 8 for i in range(4)
    }


def has_only_needed_blobs(model):
    moves = json.loads((model / "manifest.json").read_text())["moves"]
    needed = set()
    for record in (json.loads(file.read_text()) for file in (model / "versions").iterdir()):
        for file in (record["module"], record["config"], *record["checkpoint"]):
            for blob in file.get("blobs", [file["sha256"]]):
                needed |= {move["to"] for move in moves.get(blob, [{"to": blob}])}
    with contextlib.suppress(FileNotFoundError):  # a compaction is under way
        return set(contents_of(model / "blobs").values()) == needed


class Operator:
    """Changes the model until the daemon dies."""

    def __init__(self, seed):
        self.random, self.values = random.Random(seed), itertools.count(1)
        self.acknowledged = self.asked = self.changes = 0

    def work(self, daemon):
        with contextlib.suppress(grpc.RpcError):
            for _ in range(10_000):
                self._change(daemon)
                self.acknowledged, self.changes = self.asked, self.changes + 1
        assert daemon.process.wait(10) == -9, daemon.log()

    def _change(self, daemon):
        listed = daemon.admin.ListVersions(admin_pb.ListVersionsRequest(model="m"))
        values = {each.version: int(each.metadata.get("value", 0)) for each in listed.versions}
        if listed.rollback_version and self.random.random() < 0.3:
            self.asked = values[listed.rollback_version]
            daemon.admin.Rollback(admin_pb.RollbackRequest(model="m"))
        else:
            self.asked = next(self.values)
            daemon.push("m", weights(self.asked), {"value": str(self.asked)})


def check(daemon, state, operator):
    """Says what became of the change that was under way."""
    served = daemon.predict("m")
    value = int(served["part0"][0])
    assert value in (operator.acknowledged, operator.asked)
    assert_close(served, weights(value))
    for version, info in daemon.versions("m").items():
        pulled = safetensors.torch.load(daemon.pull("m", version))
        assert_close(pulled, weights(info.metadata.get("value", 0)))
    assert "recover" not in daemon.log()

    until(lambda: has_only_needed_blobs(state / "store/m") and not any(state.glob("staging/*")))
    outcome = (
        "between changes"
        if operator.asked == operator.acknowledged
        else "new"
        if value == operator.asked
        else "old"
    )
    operator.acknowledged = operator.asked = value
    return outcome


def kills(folder, rounds, seed=0):
    moments, operator, outcomes = random.Random(seed), Operator(seed), Counter()
    model = save_holder(folder / "m", weights(0), "retention: {max_versions: 3}")
    write(model / "model.safetensors", weights(0))
    arguments = model, "--state-dir", folder / "state"
    start_time = 0.3
    for number in range(rounds):
        if number % 4 == 0:
            command = [BIN / "torchd", *with_any_ports(arguments)]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as starting:
                time.sleep(moments.uniform(0.5, 1) * start_time)
                starting.kill()
        start = time.monotonic()
        daemon = Daemon(*arguments)
        start_time = time.monotonic() - start
        with concurrent.futures.ThreadPoolExecutor() as pool:
            try:
                if number:
                    outcomes[check(daemon, folder / "state", operator)] += 1
                work = pool.submit(operator.work, daemon)
                time.sleep(moments.uniform(0, 0.15))
            finally:
                daemon.process.kill()
            work.result()
        daemon.kill()
    daemon = Daemon(*arguments)
    try:
        outcomes[check(daemon, folder / "state", operator)] += 1
    finally:
        daemon.stop()
    assert operator.changes > 0
    return {"kills": rounds, "acknowledged changes": operator.changes, **outcomes}
