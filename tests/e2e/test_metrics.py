"""What Prometheus sees, and what it shows about scopes."""

import hashlib

import safetensors.torch
import torch
from torch import nn

from tests.support.daemon import until
from tests.support.modules import Gated, Mlp, save_model


def test_requests_and_swaps_are_counted(serve, models, x):
    save_model(models / "mlp", Mlp(), "optimize: false")  # so that the weights keep their size
    daemon = serve()
    checkpoint = safetensors.torch.save(Mlp(1).state_dict())
    for _ in range(3):
        daemon.predict("mlp", x=x)
    for model, inputs in (("mlp", {"y": x}), ("mlp", {"x": x[:, :3]}), ("no such model", {})):
        assert daemon.call(model, inputs).exception()
    daemon.push("mlp", checkpoint)

    weight_bytes = sum(tensor.nbytes for tensor in Mlp().state_dict().values())
    for name, labels, value in [
        ("requests_total", {"code": "OK"}, 3),
        ("requests_total", {"code": "INVALID_ARGUMENT"}, 2),
        ("model_errors_total", {}, 1),
        ("request_duration_seconds_count", {}, 5),
        ("queue_duration_seconds_count", {}, 4),
        ("queue_depth", {}, 0),
        ("batch_size_count", {}, 4),
        ("swaps_total", {"result": "success"}, 1),
        ("swap_duration_seconds_count", {}, 1),
        ("model_version", {}, 2),
        ("model_info", {"version": "2", "digest": hashlib.sha256(checkpoint).hexdigest()}, 1),
        ("model_info", {"version": "1"}, None),
        ("weight_bytes", {"version": "2"}, weight_bytes),
        ("weight_bytes", {"version": "1"}, weight_bytes),
    ]:
        assert daemon.metric(f"torchd_{name}", model="mlp", **labels) == value, name
    assert daemon.metric("torchd_requests_total", model="", code="NOT_FOUND") == 1
    assert {sample.labels.get("model") for sample in daemon.samples()} == {None, "", "mlp"}
    assert daemon.metric("torchd_process_resident_memory_bytes") > 2**20


def test_a_models_name_stays_text_in_a_label(serve, models, x):
    name = 'ü "quoted" \\ {braced}'
    save_model(models / name, Mlp())
    daemon = serve()
    daemon.predict(name, x=x)
    assert daemon.metric("torchd_requests_total", model=name) == 1


def test_a_scope_sees_the_buffers_made_inside_the_model_and_reuses_them(serve, models):
    save_model(models / "m", nn.Sequential(nn.Linear(1, 2**18), nn.Tanh(), nn.Linear(2**18, 1)))
    daemon = serve("--workers", "1", "--max-pool-size", "8MiB")
    daemon.predict("m", input=torch.ones(1, 1))
    # The two hidden activations, of 1 MiB each, are alive together.
    assert 2 * 2**20 <= daemon.metric("torchd_scope_peak_bytes_sum") < 3 * 2**20
    pooled = daemon.metric("torchd_scope_pool_bytes")
    assert pooled >= 2 * 2**20
    for _ in range(10):
        daemon.predict("m", input=torch.ones(1, 1))
    assert daemon.metric("torchd_scope_pool_bytes") < pooled + 2**20
    for rows in range(2, 12):
        daemon.predict("m", input=torch.ones(rows, 1))
        assert daemon.metric("torchd_scope_pool_bytes") <= 8 * 2**20


def test_live_buffers_return_to_their_baseline(serve, models, gate, x):
    def live():
        return daemon.metric("torchd_scope_live_buffers")

    save_model(models / "m", Gated(), "keep_warm: 0\nbatching:\nsamples: [{x: [[0.5, 1, 2, 3]]}]")
    daemon = serve("--workers", "1")
    baseline, created = live(), daemon.metric("torchd_scope_created_in_scope_total")

    blocker = daemon.call("m", {"x": x, "gate": gate.path})
    until(gate.entered)
    good = [daemon.call("m", {"x": torch.randn(rows, 4)}) for rows in [1, 2, 3, 2000] * 25]
    cancelled = [daemon.call("m", {"x": x}) for _ in range(50)]
    until(lambda: daemon.metric("torchd_queue_depth") == 150)
    assert live() >= baseline + 150
    bad = [
        daemon.call("m", inputs) for inputs in [{"x": x.double()}, {"y": x}, {"x": x[:, :3]}] * 20
    ]
    assert daemon.call("m", {"x": x}, timeout=0.2).exception()
    for call in [*cancelled, blocker]:
        call.cancel()
    assert all(call.exception() is None for call in good)
    assert all(call.exception() is not None for call in bad)
    until(lambda: live() == baseline)
    assert daemon.metric("torchd_scope_created_in_scope_total") > created + 100

    for seed in range(20):
        daemon.push("m", Gated(seed).state_dict())
        daemon.predict("m", x=x)
    until(lambda: live() == baseline)
    assert daemon.metric("torchd_scope_escaped_bytes_sum") == 0
    daemon.ctl("unload", "m")
    until(lambda: live() == 0)
