"""One request or model cannot take down the others, and nothing blocks the way back."""

import http.client
import json
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn, tensor
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import Daemon, until
from tests.support.files import write
from tests.support.memory import peak_below
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN
from tests.support.sanitizers import measures_memory

LOWEST = -(2**63)
OPERATORS = BIN / "libtest_operators.so"


class Operators(nn.Module):
    def forward(self, which: str, a: Tensor, b: Tensor) -> Tensor:
        table = torch.arange(40.0).view(10, 4)
        if which == "bag":
            return F.embedding_bag(a, table, b, mode="max")
        if which == "quantized bag":
            packed = torch.ops.quantized.embedding_bag_byte_prepack(table)
            return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(packed, a, b)
        if which == "div":
            return torch.div(a, b, rounding_mode="trunc")
        if which == "div_":
            return a.div_(int(b), rounding_mode="trunc")
        if which == "lcm":
            return torch.lcm(a, b)
        if which == "%":
            return torch.tensor(int(a) % int(b))
        if which == "//":
            return torch.tensor(int(a) // int(b))
        if which == "divmod":
            return torch.tensor(divmod(int(a), int(b))[0])
        if which == "segments":
            return torch.segment_reduce(a, "sum", offsets=b)
        if which == "unpack":
            return torch._pad_packed_sequence(a, b, False, 0.0, 3)[0]
        if which == "ctc":
            return F.ctc_loss(table.view(5, 2, 4).log_softmax(2), a, torch.tensor([5, 5]), b)
        if which == "csr":
            return torch._convert_indices_from_coo_to_csr(a, int(b))
        if which == "coo":
            return torch._convert_indices_from_csr_to_coo(a, b)
        if which == "sparse":
            return torch.sparse_coo_tensor(a, b, [3, 3]).to_dense()
        if which == "attention":
            return F.scaled_dot_product_attention(a, b, b, enable_gqa=True)
        if which == "pool":
            return F.max_pool1d(a, int(b))
        if which == "range":
            return torch.arange(0, int(a), int(b))
        if which == "unfold":
            return F.unfold(a, [2, 2], dilation=[int(b), 1])
        if which == "ldl":
            return torch.linalg.ldl_solve(a, b, a)
        return torch.linalg.eigvals(a).real


FAR = 10**9
IDS = tensor([1, 2, 3])
# For each, arguments that work, and then some that would end the process.
CASES = {
    "bag": [(IDS, tensor([0, 2])), (IDS, tensor([0, -FAR, 2])), (IDS, IDS[:0])],
    "quantized bag": [(IDS, tensor([0, 2])), (IDS[:0], tensor([0, 1, 2]))],
    "div": [
        (tensor([LOWEST, 7]), tensor([2, -1])),
        (tensor([LOWEST]), tensor([-1])),
        (tensor([-(2**31)], dtype=torch.int32), tensor(-1)),
    ],
    "div_": [(tensor([7]), tensor(-1)), (tensor([LOWEST]), tensor(-1))],
    "lcm": [(IDS, tensor(4)), (tensor([LOWEST]), tensor(5))],
    "%": [(tensor(-7), tensor(3)), (tensor(7), tensor(0)), (tensor(LOWEST), tensor(-1))],
    "//": [(tensor(-7), tensor(-1)), (tensor(LOWEST), tensor(-1))],
    "divmod": [(tensor(7), tensor(2)), (tensor(LOWEST), tensor(-1))],
    "segments": [(torch.ones(6), tensor([0, 2, 6])), (torch.ones(6), tensor([-FAR, 2, 6]))],
    "unpack": [(torch.ones(5, 2), tensor([3, 1, 1])), (torch.ones(5, 2), tensor([3, -FAR, 1]))],
    "ctc": [
        (tensor([[1, 2], [3, -100]]), tensor([2, 1])),
        (tensor([[1, -FAR], [3, 1]]), tensor([2, 1])),
    ],
    "csr": [(IDS, tensor(5)), (tensor([1, 2, -FAR]), tensor(5))],
    "coo": [(tensor([0, 1, 3]), IDS), (tensor([0, -FAR, 3]), IDS)],
    "sparse": [(tensor([[0], [2]]), torch.ones(1)), (tensor([[FAR], [2]]), torch.ones(1))],
    "attention": [
        (torch.ones(4, 3, 8), torch.ones(2, 6, 8)),
        (torch.ones(4, 3, 8), torch.ones(0, 6, 8)),
    ],
    "pool": [(torch.ones(1, 2, 4), tensor(2)), (torch.ones(1, 2, 3), tensor(2**63 - 1))],
    "range": [(tensor(-3), tensor(-1)), (tensor(LOWEST), tensor(-1))],
    "unfold": [(torch.ones(1, 1, 3, 3), tensor(2)), (torch.ones(1, 1, 3, 3), tensor(2**63 - 1))],
    "ldl": [(torch.eye(3), IDS.int()), (torch.eye(5), -torch.ones(5).int())],
    "eigenvalues": [(torch.eye(3), IDS), (torch.full((5, 5), torch.nan), IDS)],
}


def test_arguments_that_would_end_the_process_fail_their_request_alone(serve, models):
    save_model(models / "m", Operators())
    daemon = serve()
    for which, ((a, b), *fatal) in CASES.items():
        for wrong in fatal:
            with refused("INVALID_ARGUMENT"):
                daemon.predict("m", which=which, a=wrong[0], b=wrong[1])
        got = daemon.predict("m", which=which, a=a, b=b)["output"]
        assert_close(got, Operators()(which, a.clone(), b), msg=which)


def save_crashing(folder, config=None):
    class Crashing(nn.Module):
        def forward(self, x):
            return torch.ops.sample.abort_on_zero(x)

    torch.ops.load_library(OPERATORS)
    return save_model(folder, Crashing(), config)


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_last_line_of_a_crash_names_the_model_version_and_request(models, state, form):
    save_crashing(models / "m")
    flags = ["--state-dir", state, "--library", OPERATORS, "--log-format", form]
    daemon = Daemon(models, *flags, ready=False)
    until(lambda: daemon.get("/v2/health/ready")[0] == 200)
    with pytest.raises(grpc.RpcError):
        daemon.call("m", {"x": torch.zeros(2, 3)}, request_id='r"7').result()
    assert daemon.process.wait() == -signal.SIGABRT
    line = daemon.log().splitlines()[-1]
    line = json.loads(line)["message"] if form == "json" else line
    assert line.endswith("running model 'm' version 1 on request 'r?7' with x=Float[2,3]")


def test_a_module_that_crashed_the_daemon_while_loading_is_set_aside(serve, models, state, x):
    save_model(models / "good", Mlp())
    daemon = serve("--library", OPERATORS)
    save_crashing(models / ".new", "inputs: {x: {dtype: F32, shape: [2]}}").rename(models / "m")
    assert daemon.process.wait(60) == -signal.SIGABRT
    assert daemon.log().endswith("while loading model 'm' version 1\n")

    daemon = serve("--library", OPERATORS, "--ready-when", "any")
    assert "set aside" in until(lambda: daemon.info("m").problem)
    assert_close(daemon.predict("good", x=x)["output"], Mlp()(x))
    (models / "m/torchd.yaml").write_text("samples: [{x: [1.0, 2.0]}]")
    until(lambda: daemon.info("m").current_version == 1)


class Shrink(nn.Module):
    """Never ends on an infinity, or with a factor of 1."""

    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(tensor([0.5]))

    def forward(self, x):
        while bool(x.abs().max() > 1):
            x = x * self.factor
        return x


class ForkedShrink(nn.Module):
    def __init__(self):
        super().__init__()
        self.shrink = Shrink()

    def forward(self, x):
        return torch.jit.wait(torch.jit.fork(self.shrink, x))


ENDLESS = {"x": tensor([torch.inf])}


@pytest.mark.parametrize(
    ("module", "config", "flags"),
    [(Shrink, "", ["--max-run-time", "200ms"]), (ForkedShrink, "max_run_time: 200ms", [])],
)
def test_a_run_has_a_time_limit(serve, models, module, config, flags):
    save_model(models / "m", module(), config)
    daemon = serve(*flags)
    with refused("DEADLINE_EXCEEDED", "stopped after 200ms", "max_run_time"):
        daemon.predict("m", **ENDLESS)
    assert daemon.predict("m", x=tensor([4.0]))["output"] == 1


def test_other_models_answer_while_endless_runs_hold_every_worker(serve, models, x):
    for name in ("first", "second"):
        save_model(models / name, Shrink())
    save_model(models / "good", Mlp())
    daemon = serve("--workers", "2", "--max-run-time", "0")
    stuck = [daemon.call("first", ENDLESS) for _ in range(3)]
    until(lambda: daemon.metric("torchd_queue_depth", model="first") == 1)
    stuck.append(daemon.call("second", ENDLESS))
    for _ in range(20):
        assert_close(daemon.predict("good", x=x)["output"], Mlp()(x))
    assert not any(call.done() for call in stuck)
    for name in ("first", "second"):
        daemon.ctl("unload", name)
    assert all("the model was unloaded" in call.exception().details() for call in stuck)
    until(lambda: [name for name, _ in daemon.threads()].count("torchd-worker") == 2)


@pytest.mark.parametrize("command", ["rollback", "unload", "delete"])
def test_a_warm_up_that_hangs_does_not_block_the_way_back(serve, models, command):
    folder = save_model(models / "m", Shrink(), "samples: [{x: [8.0]}]")
    daemon = serve("--max-check-time", "0")
    daemon.push("m", {"factor": tensor([0.25])})
    write(folder / "model.safetensors", {"factor": tensor([1.0])})
    until(lambda: "loading" in daemon.run_ctl("memory").stdout)
    daemon.ctl("--timeout", "60s", command, "m")
    assert command in [event.action for event in daemon.events("m")]
    daemon.kill()


def test_a_rollback_does_not_try_the_version_that_returns_on_a_request_that_hangs_it(serve, models):
    module = Shrink()
    module.factor.fill_(1)
    save_model(models / "m", module, "keep_warm: 0")
    daemon = serve("--max-check-time", "0")
    daemon.push("m", {"factor": tensor([0.5])})
    daemon.predict("m", x=tensor([8.0]))
    assert daemon.ctl("--timeout", "60s", "rollback", "m")["version"] == 1


@pytest.fixture
def small_disk(state):
    state.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", state]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot mount a file system")
    yield
    subprocess.run(["umount", "--lazy", state], check=True)


def fill(path):
    with pytest.raises(OSError, match="No space"), path.open("ab", buffering=0) as file:  # noqa: PT012
        while True:
            file.write(bytes(4096))


def test_a_full_disk_blocks_only_new_versions(small_disk, serve, models, state):
    save_model(models / "m", Mlp())
    daemon = serve()
    for seed in (1, 2):
        daemon.push("m", Mlp(seed).state_dict())
    for version in (2, 1):
        fill(state / "filler")
        assert daemon.ctl("rollback", "m")["version"] == version
    with refused("RESOURCE_EXHAUSTED", "No space"):
        daemon.push("m", Mlp(3).state_dict())
    daemon.kill()
    fill(state / "filler")
    daemon = serve()
    assert daemon.info("m").current_version == 1
    for command in ("unload", "delete"):
        fill(state / "filler")
        daemon.ctl(command, "m")
    assert list((state / "store/m/blobs").iterdir()) == []


def test_a_busy_rest_client_is_told_to_leave_while_the_daemon_drains(serve, models):
    save_model(models / "m", Mlp())
    daemon = serve("--drain-delay", "1m")
    connection = http.client.HTTPConnection(daemon.http_address)

    def is_told_to_leave():
        connection.request("GET", "/v2/models/m")
        with connection.getresponse() as reply:
            assert reply.status == 200
            return reply.read() and reply.will_close

    assert not is_told_to_leave()
    daemon.process.terminate()
    daemon.wait_for_log("draining")
    assert is_told_to_leave()
    daemon.kill()


@measures_memory
@pytest.mark.parametrize(("count", "rows"), [(6, 6_000_000), (1000, 50_000)])
def test_waiting_inputs_stay_within_the_memory_limit(serve_busy, gate, count, rows):
    daemon = serve_busy(nn.Linear(4, 1), "", "--max-memory", "512MiB")
    inputs, idle = {"input": torch.ones(rows, 4)}, daemon.status("RssAnon")
    with peak_below(daemon, 512 << 20):
        calls = [daemon.call("m", inputs) for _ in range(count)]
        until(
            lambda: (
                sum(call.done() for call in calls) + daemon.metric("torchd_queue_depth", model="m")
                == count
            )
        )
        gate.open()
        # gRPC sheds load by ending calls and by closing connections.
        assert {call.code().name for call in calls} <= {"OK", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
    daemon.channel.close()  # gRPC keeps a connection's read buffer as large as it has grown
    until(lambda: daemon.status("RssAnon") < idle + (64 << 20))
    daemon.ctl("predict", "m", "input=[[1.0, 2, 3, 4]]")


@measures_memory
def test_calls_are_answered_as_soon_as_the_buffers_are_no_longer_full(serve, models):
    save_model(models / "m", nn.Linear(4, 1))
    daemon = serve("--max-memory", "512MiB")
    with refused("RESOURCE_EXHAUSTED"):
        daemon.predict("m", input=torch.ones(15_000_000, 4))
    assert daemon.ctl("unload", "m")["model"] == "m"


@measures_memory
def test_optimising_stays_within_the_memory_limit(serve, models):
    """Winograd's weights are four times as large as these 101 MiB."""
    layers = [each for _ in range(180) for each in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())]
    module, x = nn.Sequential(*layers), torch.randn(1, 128, 16, 16)
    save_model(models / "m", torch.jit.trace(module, x))
    daemon = serve("--max-memory", "450MiB", ready=False)
    with peak_below(daemon, 450 << 20):
        daemon.wait_for_log("INFO +ready")
    assert_close(daemon.predict("m", input=x)["output"], module(x), rtol=1e-4, atol=1e-4)


@measures_memory
def test_a_large_request_is_not_kept_to_try_versions_on(serve, models):
    module = nn.Linear(4, 1)
    save_model(models / "m", module)
    daemon = serve()
    daemon.predict("m", input=torch.ones(4_000_000, 4))
    before = daemon.reset_peak_memory()
    daemon.push("m", module.state_dict())
    assert daemon.status("VmHWM") - before < 32 << 20


@measures_memory
def test_new_shapes_take_no_lasting_memory(serve, models):
    module = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 8, 3, 2), nn.AdaptiveAvgPool2d(1))
    save_model(models / "m", torch.jit.trace(module, torch.ones(1, 3, 16, 16)))
    daemon = serve("--workers", "2")
    sizes = random.Random(0)

    def memory_after(count):
        images = [
            torch.ones(1, 3, sizes.randint(8, 90), sizes.randint(8, 90)) for _ in range(count)
        ]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda image: daemon.predict("m", input=image), images))
        return daemon.status("RssAnon")

    before = memory_after(300)
    assert memory_after(500) - before < 10 << 20


def test_a_request_that_a_module_refuses_does_not_cost_it_its_replica(serve, models, x):
    class Recurrent(nn.Module):  # each replica makes its own copy of an LSTM's weights
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 256)

        def forward(self, x):
            return self.lstm(x)[0]

    save_model(models / "m", Recurrent())
    daemon = serve("--workers", "1")

    def held():
        daemon.predict("m", x=x)
        with refused("INVALID_ARGUMENT"):
            daemon.predict("m", x=torch.ones(2, 5))
        return int(daemon.ctl("memory")["other_tensor_bytes"])

    assert held() > 1 << 20
