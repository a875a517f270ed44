"""Runs and loads that would take too much memory or time."""

import contextlib
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.daemon import until
from tests.support.files import write
from tests.support.memory import peak_below
from tests.support.modules import Gate, Gated, Mlp, save_holder, save_model
from tests.support.paths import BIN
from tests.support.queues import assert_each_answered_as, enqueue
from tests.support.sanitizers import measures_memory
from tests.support.wire import admin_pb

MIB = 1 << 20


class HungryRows(Mlp):
    """Takes 128 KiB for each unit of each row's largest input, and can be batched."""

    def forward(self, x: Tensor) -> Tensor:
        rows = torch.repeat_interleave((x.amax(1).clamp(min=0) * (1 << 14)).long())
        return self.second(torch.tanh(self.first(x + 0 * rows[:1])))


class Hungry(Mlp):
    """Holds as many pieces of 1 MiB as its largest input says."""

    def forward(self, x: Tensor) -> Tensor:
        pieces = [x.new_ones(1 << 18) for _ in range(int(x.max()))]
        for piece in pieces:
            x = x * piece[0]
        return self.second(torch.tanh(self.first(x)))


class Spinner(nn.Module):
    def forward(self, steps: int) -> int:
        total = 0
        while steps != 0:
            steps, total = steps - 1, (total + steps) % 7
        return total


class Endless(Mlp):
    """With a negative `steps`, a submodule loops for good and makes no tensor."""

    def __init__(self):
        super().__init__()
        self.spinner = Spinner()

    def forward(self, x: Tensor, steps: int = 0) -> Tensor:
        return self.second(torch.tanh(self.first(x))) + self.spinner(steps)


class Climber(nn.Module):
    """With a step of 0, it never gets to 3."""

    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        while bool(x.sum() < 3):
            x = x + self.step
        return x


STUCK = {"step": torch.zeros(1)}


def test_a_push_whose_check_never_ends_is_refused(serve, models):
    save_model(models / "m", Climber(), "samples: [{x: [0.5]}]")
    daemon = serve("--max-check-time", "1s")
    with refused("FAILED_PRECONDITION", "sample 1", "not ended after 1s; --max-check-time"):
        daemon.push("m", STUCK)


def test_its_caller_can_end_such_a_check(serve, models, tmp_path):
    save_model(models / "m", Climber(), "samples: [{x: [0.5]}]")
    daemon = serve("--max-check-time", "0")
    file = write(tmp_path / "stuck.safetensors", STUCK)
    with subprocess.Popen(
        [BIN / "torchctl", "--server", daemon.address, "push", "m", file]
    ) as push:
        until(lambda: len(daemon.ctl("memory")["versions"]) == 2)
        push.kill()
    daemon.wait_for_log("the call ended while the version was being checked")
    assert daemon.push("m", {"step": torch.full((1,), 2.0)}).version == 2


@pytest.mark.parametrize("is_ended", [True, False])
def test_a_shadow_that_loops_gives_its_worker_back(serve, models, is_ended):
    save_model(models / "m", Climber(), "samples: [{x: [5.0]}]")
    daemon = serve("--workers", 1)
    daemon.push("m", STUCK, stage=True)
    daemon.ctl("shadow", "m", 2)
    daemon.predict("m", x=torch.ones(1))
    until(lambda: has_no_free_worker(daemon))
    if is_ended:
        daemon.ctl("shadow", "m", "--off")
    assert daemon.predict("m", x=torch.full((1,), 4.0))["output"].item() == 4
    assert (daemon.metric("torchd_shadow_requests_total", result="error") or 0) == (not is_ended)


def has_no_free_worker(daemon):
    return daemon.call("m", {"x": torch.full((1,), 4.0)}, timeout=0.5).exception() is not None


def test_a_request_past_the_memory_cap_fails_alone_even_in_a_batch(serve_busy, gate, x):
    config = "max_run_memory: 8MiB\nbatching: {}\nsamples: [{x: [[0.5, 1, 2, 3]]}]"
    daemon = serve_busy(HungryRows(), config)
    before, greedy, after = enqueue(daemon, [x, torch.full((1, 4), 1e3), x + 3])
    gate.open()
    with refused("RESOURCE_EXHAUSTED", "model 'm'", "max_run_memory is 8.0 MiB"):
        greedy.result()
    assert_each_answered_as(HungryRows(), [x, x + 3], [before, after])
    assert daemon.metric("torchd_batch_size_sum", model="m") == 3 + 3


@measures_memory
def test_a_run_cannot_take_the_daemon_past_its_limit(serve, models, x):
    save_model(models / "m", Hungry())
    daemon = serve("--max-memory", "600MiB")
    with refused("RESOURCE_EXHAUSTED", "the daemon's limit"):
        daemon.predict("m", x=torch.full((1, 4), 2000.0))
    assert_close(daemon.predict("m", x=x + 200)["output"], Hungry()(x + 200))


@pytest.mark.parametrize("optimize", ["true", "false"])
def test_a_loop_stops_when_its_request_expires_or_is_cancelled(serve, models, optimize, x):
    save_model(models / "m", Endless(), f"optimize: {optimize}\nsamples: [{{x: [[0.5, 1, 2, 3]]}}]")
    daemon = serve("--workers", 1)
    assert daemon.ctl("describe", "m")["optimization"].startswith(
        "2 layers" if optimize == "true" else "no"
    )
    for _ in range(3):  # TorchScript compiles it anew after the first runs
        with refused("DEADLINE_EXCEEDED"):
            daemon.call("m", {"x": x, "steps": -1}, timeout=0.3).result()
        assert_close(outputs(daemon, x, 10), Endless()(x, 10))
    taken = daemon.metric("torchd_queue_duration_seconds_count", model="m")
    call = daemon.call("m", {"x": x, "steps": -1})
    until(lambda: daemon.metric("torchd_queue_duration_seconds_count", model="m") > taken)
    call.cancel()
    assert_close(outputs(daemon, x, 3), Endless()(x, 3))
    assert daemon.versions("m")[1].errors == 0


def outputs(daemon, x, steps):
    return daemon.predict("m", x=x, steps=steps)["output"]


def test_a_batch_runs_on_while_anyone_waits_for_it(serve_busy, gate, tmp_path, x):
    second = Gate(tmp_path / "second")
    second.open()
    daemon = serve_busy(
        Gated(), f"batching: {{}}\nsamples: [{{x: [[0.5, 1, 2, 3]], gate: '{second.path}'}}]"
    )
    second.flags[:] = bytes(2)
    leaves, stays = enqueue(daemon, [{"x": x, "gate": second.path}] * 2)
    gate.open()
    until(second.entered)
    leaves.cancel()
    daemon.ctl("list")  # the cancellation has arrived by now
    second.open()
    assert_each_answered_as(Gated(), [x], [stays])
    assert daemon.metric("torchd_batch_size_count", model="m") == 1


@measures_memory
def test_a_push_or_load_that_would_not_fit_is_refused_before_it_allocates(serve, models, state):
    """The push is of half-precision weights, which would double in memory."""
    save_holder(models / "m", {"table": torch.zeros(50 * MIB)})
    daemon = serve("--max-memory", "440MiB")
    stored, resident = contents_of(state), daemon.reset_peak_memory()
    with refused("RESOURCE_EXHAUSTED", "needs 200.0 MiB", "limit of 440.0 MiB"):
        daemon.push("m", {"table": torch.ones(50 * MIB, dtype=torch.half)})
    assert contents_of(state) == stored
    save_holder(models.parent / "other", {"table": torch.zeros(50 * MIB)}).rename(models / "other")
    until(lambda: daemon.info("other") and "needs 200.0 MiB" in daemon.info("other").problem)
    assert daemon.status("VmHWM") - resident < 100 * MIB
    daemon.ctl("unload", "m")
    assert daemon.ctl("load", "other")["version"] == 1


@measures_memory
def test_a_compressed_module_counts_at_its_full_size(serve, models, tmp_path):
    plain = save_holder(tmp_path / "plain", {"table": torch.zeros(45 * MIB)}) / "model.pt"
    (models / "m").mkdir()
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(models / "m/model.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out,
    ):
        for name in source.namelist():
            out.writestr(name, source.read(name))
    daemon = serve("--max-memory", "200MiB", ready=False)
    until(lambda: "needs 180.0 MiB" in daemon.info("m").problem)


@measures_memory
def test_exports_take_turns_within_the_limit(serve, models):
    save_holder(models / "m", {"table": torch.zeros(10 * MIB)})
    limit = (630 if torch.version.cuda else 500) * MIB  # CUDA's libraries hold the difference
    daemon = serve("--max-memory", limit)
    daemon.push("m", {"table": torch.ones(10 * MIB)})
    daemon.reset_peak_memory()

    def export(_):
        call = daemon.admin.ExportModule(admin_pb.ExportModuleRequest(model="m"))
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code().name

    with peak_below(daemon, limit), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(export, range(8))) - {"RESOURCE_EXHAUSTED"} == {"OK"}


@measures_memory
def test_a_model_that_fits_only_once_is_served_as_it_is(serve, models):
    module = nn.Linear(8192, 6400)
    save_model(models / "m", module, f"samples: [{{input: {[[0.5] * 8192]}}}]")
    daemon = serve("--max-memory", "440MiB")
    assert "it needs 200.0 MiB" in daemon.ctl("describe", "m")["optimization"]
    x = torch.randn(1, 8192)
    assert_close(daemon.predict("m", input=x)["output"], module(x), rtol=1e-4, atol=1e-4)
