"""A long mix of good requests, mistakes, disconnects and swaps, after which nothing has grown."""

import concurrent.futures
import json
import random
import socket
import statistics
import time
from collections import Counter, deque

import grpc
import numpy as np
import psutil
import torch

from tests.support.checks import refused
from tests.support.daemon import Daemon, until
from tests.support.modules import Mlp, save_model
from tests.support.sanitizers import SANITIZED
from tests.support.surface import rest_request, try_route
from tests.support.wire import admin_pb, inference_grpc, predict_request

IN_FLIGHT = 32
MODULES = 8
POOLS = [f"torchd-{name}" for name in ("admin", "loader", "pruner", "reader", "transfer")]
# Each kind of request, with its share and the codes that it may get.
KINDS = {
    "good": (92, {"OK"}),
    "wrong shape": (3, {"INVALID_ARGUMENT"}),
    "unknown model": (1, {"NOT_FOUND"}),
    "cancelled": (2, {"OK", "CANCELLED"}),
    "hurried": (2, {"OK", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}),
}


class Soak:
    def __init__(self, daemon, seed):
        self.daemon, self.random, self.codes = daemon, random.Random(seed), Counter()
        self.modules = [Mlp(seed) for seed in range(MODULES)]
        self.inputs = [torch.randn(self.random.randint(1, 300), 4) for _ in range(200)]
        self.requests = [predict_request("m", {"x": x}) for x in self.inputs]
        self.wrong = [predict_request("m", {"x": torch.zeros(2, n)}) for n in range(5, 50)]
        self.answers = [
            [module(x).flatten().numpy() for x in self.inputs] for module in self.modules
        ]
        self.pushes = 0

    def check(self, version, which, data):
        assert np.abs(data - self.answers[(version - 1) % MODULES][which]).max() < 1e-5

    def send(self):
        [kind] = self.random.choices(list(KINDS), [share for share, _ in KINDS.values()])
        which = self.random.randrange(len(self.requests))
        request = self.requests[which]
        if kind == "wrong shape":
            request = self.random.choice(self.wrong)
        elif kind == "unknown model":
            request = predict_request(f"m{self.random.random()}", {})
        timeout = self.random.uniform(0, 0.003) if kind == "hurried" else 60
        call = self.daemon.inference.Predict.future(request, timeout=timeout)
        if kind == "cancelled":
            call.cancel()
        return kind, which, call

    def finish(self, kind, which, call):
        code = call.code().name
        assert code in KINDS[kind][1], f"{kind}: {code} {call.details()}"
        self.codes[code] += 1
        if code == "OK":
            reply = call.result()
            self.check(reply.version, which, np.frombuffer(reply.outputs[0].tensor.data, "f4"))

    def predict(self, count):
        calls = deque()
        for _ in range(count):
            calls.append(self.send())
            if len(calls) == IN_FLIGHT:
                self.finish(*calls.popleft())
        for call in calls:
            self.finish(*call)

    def swap(self, number):
        if number % 4 == 3:
            self.daemon.admin.Rollback(admin_pb.RollbackRequest(model="m"))
            return
        self.pushes += 1
        pushed = self.daemon.push("m", self.modules[self.pushes % MODULES].state_dict())
        assert pushed.version == self.pushes + 1

    def disturb(self, number):
        daemon, which = self.daemon, number % len(self.inputs)
        with refused("INVALID_ARGUMENT"):
            daemon.push("m", {f"wrong{number}": torch.zeros(1)})
        reply = json.loads(
            try_route(daemon, "POST /v2/models/m/infer", rest_request(self.inputs[which]))[1]
        )
        self.check(int(reply["model_version"]), which, np.array(reply["outputs"][0]["data"]))
        with socket.create_connection(daemon.http_address.split(":")) as client:
            client.sendall(b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(daemon.address, options) as channel:
            next(inference_grpc.InferenceStub(channel).PredictStream(iter(self.requests)))
        assert daemon.get("/metrics", daemon.metrics_address)[0] == 200


def pools_have_shrunk(daemon):
    """A pool that has had no work for a while keeps one thread."""
    threads = Counter(name for name, _ in daemon.threads())
    return all(threads[pool] <= 1 for pool in POOLS)


def levels(daemon):
    """At rest. gRPC's pool is counted apart: its own timer keeps a burst's threads from ending."""
    process, samples = psutil.Process(daemon.process.pid), []
    until(lambda: pools_have_shrunk(daemon))
    for _ in range(5):
        time.sleep(0.3)  # the interval between samples
        names = [name for name, _ in daemon.threads()]
        pooled = names.count("event_engine")
        samples.append(
            {
                "memory, KiB": daemon.status("RssAnon") >> 10,  # the kernel may drop the rest
                "descriptors": process.num_fds(),
                "threads": len(names) - pooled,
                "gRPC's pool": pooled,
            }
        )
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def soak(folder, requests, swaps, seed=0):
    config = (
        "batching: {max_size: 512}\nretention: {max_versions: 4}\nsamples: [{x: [[0.5, 1, 2, 3]]}]"
    )
    daemon = Daemon(save_model(folder / "m", Mlp(), config), "--state-dir", folder / "state")
    try:
        run = Soak(daemon, seed)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for number in range(swaps):
                if number == swaps // 10:
                    early = levels(daemon)
                others = [pool.submit(work, number) for work in (run.swap, run.disturb)]
                run.predict(requests // swaps)
                for other in others:
                    other.result()
        late = levels(daemon)
    finally:
        daemon.stop()
    allowed = dict.fromkeys(early, 1.05) | {"gRPC's pool": 2}
    if SANITIZED:
        del allowed["memory, KiB"]
    assert all(late[key] <= factor * early[key] for key, factor in allowed.items()), (early, late)
    assert not list((folder / "state/staging").iterdir())
    grown = {key: f"{early[key]:,} to {late[key]:,}" for key in early}
    return {"requests": run.codes.total(), "swaps": swaps, **run.codes, **grown}
