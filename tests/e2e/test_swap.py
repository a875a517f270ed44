"""Swaps are judged by outputs."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.daemon import until
from tests.support.load import assert_each_from_its_version
from tests.support.modules import Gated, Lstm, Mlp, Tied, save_model
from tests.support.wire import outputs_of


class TiedThroughView(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.encode = nn.Parameter(torch.randn(4, 3))
        self.decode = nn.Parameter(self.encode.data.t())
        self.first_row = self.encode.data[0]

    def forward(self, x: Tensor):
        return (x @ self.encode + self.first_row) @ self.decode


class ChannelsLast(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.register_buffer("shift", torch.randn(1).expand(3))

    def forward(self, x: Tensor):
        return self.conv(x.reshape(1, 2, 2, 2)).flatten() + self.shift


@pytest.mark.parametrize("config", ["", "batching: {max_size: 16}"], ids=["single", "batched"])
def test_200_swaps_under_load_fail_no_request_and_mix_no_versions(serve, models, config):
    save_model(models / "mlp", Mlp(1), config)
    modules = {version: Mlp(version) for version in range(1, 202)}
    daemon = serve()
    answers, done = [], threading.Event()

    def client(seed):
        generator = torch.Generator().manual_seed(seed)
        while not done.is_set():
            inputs = torch.randn(4, 1 + seed % 2, 4, generator=generator)
            calls = [daemon.call("mlp", {"x": x}) for x in inputs]
            answers.extend((x, call.result()) for x, call in zip(inputs, calls, strict=True))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, seed) for seed in range(4)]
        try:
            for version in range(2, 202):
                assert daemon.push("mlp", modules[version].state_dict()).version == version
                until(
                    lambda v=version: (
                        any(c.done() for c in clients) or (answers and answers[-1][1].version == v)
                    )
                )
        finally:
            done.set()
        for future in clients:
            future.result()

    assert {response.version for _, response in answers} >= set(range(2, 202))
    assert_each_from_its_version(answers, modules)
    assert daemon.metric("torchd_swaps_total", result="success") == 200
    assert daemon.metric("torchd_requests_total", code="OK") == len(answers)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *itertools.product([Lstm, Tied, ChannelsLast], ["script", "trace"]),
        (TiedThroughView, "script"),
    ],
)
def test_new_weights_reach_everything_that_uses_them(share, models, m, x, kind, form):
    save_model(models / m, kind(0) if form == "script" else torch.jit.trace(kind(0), x))
    daemon = share("--workers", 2)
    for seed in (0, 1, 2):
        if seed:
            daemon.push(m, kind(seed).state_dict())
        for call in [daemon.call(m, {"x": x}) for _ in range(8)]:
            assert_close(outputs_of(call.result())["output"], kind(seed)(x))
    for seed in (1, 0):
        daemon.ctl("rollback", m)
        assert_close(daemon.predict(m, x=x)["output"], kind(seed)(x))


def test_reading_an_lstms_weights_is_not_mistaken_for_writing(share, models, m):
    save_model(models / m, Lstm(0), "batching:\nsamples: [{x: [[0.5, 1, 2, 3]]}]")
    assert share().ctl("describe", m)["max_batch_size"] == 8


@pytest.mark.parametrize("kind", [Tied, TiedThroughView])
def test_either_tied_name_fills_both_and_both_must_agree(share, models, m, x, kind):
    save_model(models / m, kind(0))
    daemon = share()
    names = list(kind(0).state_dict())
    for seed, name in enumerate(names, 1):
        change = daemon.push(m, {name: kind(seed).state_dict()[name]})
        assert "filled from a tied tensor" in change.notes[0]
        assert_close(daemon.predict(m, x=x)["output"], kind(seed)(x))
    with refused("INVALID_ARGUMENT", *map(repr, names), "differ"):
        daemon.push(m, {name: kind(seed).state_dict()[name] for seed, name in enumerate(names)})


def test_a_request_in_flight_finishes_on_its_version(serve, models, gate, x):
    save_model(models / "m", Gated(0), "keep_warm: 0\nsamples: [{x: [[0.5, 1, 2, 3]]}]")
    daemon = serve("--workers", "1")
    running = daemon.call("m", {"x": x, "gate": gate.path})
    until(gate.entered)
    queued = daemon.call("m", {"x": x})
    until(lambda: daemon.metric("torchd_queue_depth") == 1)
    daemon.push("m", Gated(1).state_dict())
    later = daemon.call("m", {"x": x})
    until(lambda: daemon.metric("torchd_queue_depth") == 2)
    daemon.ctl("unload", "m")
    gate.open()
    for call, version in ((running, 1), (queued, 1), (later, 2)):
        assert call.result().version == version
        assert_close(outputs_of(call.result())["output"], Gated(version - 1)(x))


def test_pushes_at_once_are_ordered_and_none_is_lost(shared, m):
    files = [safetensors.torch.save(Mlp(seed).state_dict()) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(lambda file: shared.push(m, file).version, files))
    assert sorted(versions) == list(range(2, 10))
    assert [shared.pull(m, version) for version in versions] == files


class Lookup(nn.Module):
    def __init__(self, index=0, variance=1.0):
        super().__init__()
        self.register_buffer("index", torch.tensor([index]))
        self.register_buffer("variance", torch.tensor(variance))

    def forward(self, x: Tensor):
        return x.index_select(1, self.index) / self.variance.sqrt()


@pytest.mark.parametrize(
    ("config", "probe"),
    [
        ("samples: [{x: [[0.5, 1, 2, 3]]}]", "sample 1"),
        ("", "a recent request that version 1 answers"),
    ],
    ids=["sample", "recent"],
)
def test_a_version_that_cannot_answer_is_refused(serve, models, state, x, config, probe):
    save_model(models / "m", Lookup(), config)
    daemon = serve()
    daemon.predict("m", x=x)
    before = contents_of(state)
    for bad, cause in ((Lookup(index=9), "out of"), (Lookup(variance=-1.0), "NaN")):
        with refused("FAILED_PRECONDITION", probe, cause):
            daemon.push("m", bad.state_dict())
    assert contents_of(state) == before
    assert_close(daemon.predict("m", x=x)["output"], Lookup()(x))
    assert daemon.push("m", Lookup(index=3).state_dict()).version == 2


def test_the_recent_request_is_never_written_to_disk(daemon, state):
    secret = torch.frombuffer(bytearray(b"a private input!"), dtype=torch.float32)[None]
    daemon.predict("mlp", x=secret)
    daemon.push("mlp", Mlp(1).state_dict())
    for path in contents_of(state):
        assert b"private" not in path.read_bytes()
        assert b"YSBwcml2YXRl" not in path.read_bytes()  # base64


def test_frozen_and_quantized_modules_serve_but_refuse_a_swap(serve, models, x):
    modules = {
        "frozen": torch.jit.freeze(torch.jit.script(Mlp().eval())),
        "quantized": torch.ao.quantization.quantize_dynamic(Mlp().eval(), {nn.Linear}),
    }
    for name, module in modules.items():
        save_model(models / name, module)
    daemon = serve()
    for (name, module), _ in itertools.product(modules.items(), range(2)):
        assert_close(daemon.predict(name, x=x)["output"], module(x))
        with refused(
            "FAILED_PRECONDITION",
            "cannot be replaced",
            "is frozen" if name == "frozen" else "packed",
        ):
            daemon.push(name, Mlp(1).state_dict())


def test_a_request_to_another_method_does_not_displace_the_check(share, models, m, x):
    class WithInfo(Lookup):
        @torch.jit.export
        def info(self):
            return self.index

    save_model(models / m, WithInfo())
    daemon = share()
    daemon.predict(m, x=x)
    daemon.call(m, {}, method="info").result()
    with refused("FAILED_PRECONDITION", "NaN"):
        daemon.push(m, Lookup(variance=-1.0).state_dict())


def test_a_refused_file_stays_refused_after_a_restart(serve, models, x):
    folder = save_model(models / "m", Lookup())
    daemon = serve()
    daemon.predict("m", x=x)
    safetensors.torch.save_file(Lookup(variance=-1.0).state_dict(), folder / "model.safetensors")
    until(lambda: "NaN" in daemon.info("m").problem)
    daemon.push("m", Lookup(index=2).state_dict())
    daemon.stop()
    (folder / "torchd.yaml").write_text("max_queue: 5")
    daemon = serve()
    assert_close(daemon.predict("m", x=x)["output"], Lookup(index=2)(x))
    assert "NaN" in daemon.info("m").problem
    safetensors.torch.save_file(Lookup(index=3).state_dict(), folder / "model.safetensors")
    until(lambda: daemon.info("m").current_version == 3)


def test_a_rollback_that_timed_out_in_line_does_not_run_later(serve, models, gate):
    gate.open()
    save_model(models / "m", Gated(), f"samples: [{{x: [[0.5, 1, 2, 3]], gate: '{gate.path}'}}]")
    daemon = serve()
    daemon.push("m", Gated(1).state_dict())
    gate.flags[:] = bytes(2)
    with ThreadPoolExecutor() as pool:
        push = pool.submit(daemon.push, "m", Gated(2).state_dict())
        until(gate.entered)
        timed_out = daemon.run_ctl("--timeout", "300ms", "rollback", "m")
        daemon.wait_for_log("ended before its turn")
        gate.open()
    assert (timed_out.returncode, push.result().version) == (1, 3)
    assert daemon.ctl("resume", "m")["version"] == 3
