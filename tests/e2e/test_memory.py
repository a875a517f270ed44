"""Where the daemon says that its memory is, against what the kernel says."""

import queue
import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from tests.support.daemon import until
from tests.support.modules import Gated, save_model
from tests.support.sanitizers import measures_memory
from tests.support.wire import admin_pb

MIB = 2**20
PARTS = ["weight", "pool", "stream", "upload", "other_tensor", "program", "slack", "unexplained"]


class Layers(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(count)])

    def forward(self, x: Tensor):
        return self.layers(x)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(MIB))
        self.seen = [torch.zeros(1)]

    def forward(self, x: Tensor):
        self.seen.append(x)
        return self.table.add_(1)[:2] + len(self.seen)


def resident(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+) kB", status)[1]) * 1024


def holders(daemon):
    return {v["version"]: v["held_by"] for v in daemon.ctl("memory")["versions"]}


@measures_memory
def test_the_parts_add_up_and_explain_nearly_all_of_it(serve, models):
    save_model(models / "big", Layers(4, 2048), "optimize: false")
    daemon = serve()
    daemon.push("big", Layers(4, 2048).state_dict(), labels=["new"])
    daemon.predict("big", x=torch.ones(256, 2048))
    until(lambda: daemon.ctl("memory")["slack_bytes"] < 16 * MIB)
    memory = daemon.ctl("memory")
    assert sum(memory[f"{part}_bytes"] for part in PARTS) == memory["resident_bytes"]
    assert abs(memory["resident_bytes"] - resident(daemon)) < 8 * MIB
    assert [version["weight_bytes"] for version in memory["versions"]] == [64 * MIB] * 2
    assert memory["weight_bytes"] == 128 * MIB
    assert 2 * MIB <= memory["pool_bytes"] < 32 * MIB
    assert abs(memory["unexplained_bytes"]) < 32 * MIB
    assert holders(daemon) == {1: ["warm"], 2: ["current", "label"]}

    assert re.search(r"big version 2 +64.0 MiB +current, label", daemon.run_ctl("memory").stdout)
    assert daemon.metric("torchd_memory_bytes", part="weights") == 128 * MIB
    assert abs(daemon.metric("torchd_memory_bytes") - resident(daemon)) < 8 * MIB
    assert daemon.metric("torchd_version_held", version="1", holder="warm") == 1


def test_a_stream_is_charged_with_its_state_and_named_as_what_holds_an_old_version(serve, models):
    save_model(models / "m", Remembers(), "keep_warm: 0")
    daemon = serve()
    stream = daemon.stream("m")
    for _ in range(3):
        stream.predict(x=torch.ones(MIB // 4))
    daemon.push("m", {"table": torch.ones(MIB)})
    assert holders(daemon) == {1: ["streams"], 2: ["current"]}
    assert daemon.ctl("memory")["stream_bytes"] == (4 + 3) * MIB
    assert daemon.metric("torchd_weight_bytes", version="1") >= 4 * MIB
    stream.close()
    until(lambda: holders(daemon) == {2: ["current"]})
    assert daemon.ctl("memory")["stream_bytes"] == 0


def test_a_request_in_flight_holds_its_version(serve, models, gate, x):
    save_model(models / "m", Gated())
    daemon = serve()
    call = daemon.call("m", {"x": x, "gate": gate.path})
    until(gate.entered)
    daemon.ctl("unload", "m")
    assert holders(daemon) == {1: ["requests"]}
    gate.open()
    call.result()
    until(lambda: holders(daemon) == {})


def test_an_upload_holds_one_message_at_a_time(serve, models):
    save_model(models / "m", Layers(1, 2048), "optimize: false")
    daemon = serve()
    data, parts = safetensors.torch.save(Layers(1, 2048).state_dict()), queue.SimpleQueue()
    part = admin_pb.UploadStateDictRequest
    upload = daemon.admin.UploadStateDict.future(iter(parts.get, None))
    for message in (
        part(start=part.Start(model="m")),
        part(data=data[:MIB]),
        part(data=data[MIB : 4 * MIB]),
    ):
        parts.put(message)
    until(lambda: daemon.ctl("memory")["upload_bytes"] == 3 * MIB)
    assert daemon.metric("torchd_open_uploads") == 1
    parts.put(part(data=data[4 * MIB :]))
    parts.put(None)
    upload.result()
    assert [daemon.ctl("memory")[key] for key in ("upload_bytes", "open_uploads")] == [0, 0]


@measures_memory
def test_freed_weights_go_back_to_the_system(serve, models):
    """Tensors this small come from malloc, which would keep their pages."""
    save_model(models / "m", Layers(512, 256), "keep_warm: 0")
    daemon = serve()

    def anonymous():  # the program's own pages come and go as the kernel likes
        return daemon.status("RssAnon")

    weights, loaded = 128 * MIB, anonymous()
    for _ in range(3):
        daemon.push("m", Layers(512, 256).state_dict())
    until(lambda: anonymous() < loaded + weights / 8)
    daemon.ctl("unload", "m")
    until(lambda: anonymous() < loaded - weights * 7 / 8)
