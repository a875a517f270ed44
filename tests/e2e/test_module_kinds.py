"""One suite, run over each kind of module, on the device that --device names."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.devices import SIMULATED, flags_for
from tests.support.exporting import EAGER_LIBRARY, MODULE_KINDS, save_as
from tests.support.load import assert_each_from_its_version
from tests.support.modules import Accumulator, Mlp
from tests.support.wire import kinds_of, of_kind, outputs_of


@pytest.fixture(params=MODULE_KINDS)
def kind(request, device):
    if (request.param, device) == ("aotinductor", SIMULATED):
        pytest.skip("nothing compiles for the simulated device")
    return request.param


@pytest.fixture
def libraries(device):
    return "--library", EAGER_LIBRARY, *flags_for(device)


@pytest.fixture
def start(serve, share, models, m, kind, device, libraries):
    """`alone` is for a test that restarts the daemon, or reads figures of the whole daemon."""

    def start(cls, config="", alone=False):
        save_as(kind, models / m, cls, config, device)
        return (serve if alone else share)(*libraries, "--workers", 2)

    return start


def test_answers_as_torch_does(start, m, kind, device):
    daemon = start(Mlp)
    for rows in (1, 2, 1000):
        x = torch.randn(rows, 4)
        assert_close(daemon.predict(m, x=x), {"output": Mlp()(x)})
    described = daemon.ctl("describe", m)
    assert described["version"]["module_kind"] == kind
    assert (described["device"], described["warnings"]) == (device, [])


def test_bad_inputs_are_named(start, m, x):
    daemon = start(Mlp)
    for bad, phrase in [(x.double(), "F64[2,4]"), (x[:, :3], "F32[2,3]"), (3, "an int")]:
        with refused("INVALID_ARGUMENT", "input 'x' is " + phrase):
            daemon.predict(m, x=bad)
    with refused("INVALID_ARGUMENT", "no input 'y'"):
        daemon.predict(m, y=x)
    assert_close(daemon.predict(m, x=x)["output"], Mlp()(x))


def test_swaps_under_load_mix_no_versions(start, m):
    daemon = start(Mlp, "batching:")
    modules = {version: Mlp(version - 1) for version in range(1, 22)}
    done, answers = threading.Event(), []

    def client():
        while not done.is_set():
            calls = [(x, daemon.call(m, {"x": x})) for x in torch.randn(4, 1, 4)]
            answers.extend((x, call.result()) for x, call in calls)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(2)]
        try:
            for version in range(2, 22):
                daemon.push(m, modules[version].state_dict())
                until(lambda: answers and answers[-1][1].version == version)  # noqa: B023
        finally:
            done.set()
    for finished in clients:
        finished.result()
    assert_each_from_its_version(answers, modules)
    assert daemon.ctl("describe", m)["max_batch_size"] == 8


def test_downloads_rollback_and_restart(start, m, serve, libraries, x):
    daemon = start(Mlp, "keep_warm: 0", alone=True)
    assert_close(safetensors.torch.load(daemon.pull(m)), Mlp().state_dict())
    pushed = safetensors.torch.save(Mlp(1).state_dict(), {"step": "7"})
    daemon.push(m, pushed)
    assert daemon.pull(m) == pushed
    daemon.stop()
    daemon = serve(*libraries)
    assert_close(daemon.predict(m, x=x)["output"], Mlp(1)(x))
    daemon.ctl("rollback", m)
    assert_close(daemon.predict(m, x=x)["output"], Mlp()(x))


def test_a_checkpoint_that_does_not_fit_is_refused(start, m, x):
    daemon = start(Mlp)
    good = Mlp(1).state_dict()
    for change, phrase in [
        (
            {"first.weight": good["first.weight"].t()},
            "'first.weight' is F32[4,8]; expected F32[8,4]",
        ),
        ({"second.bias": good["second.bias"].long()}, "'second.bias' is I64[3]"),
        ({"third.bias": torch.ones(1)}, "'third.bias' is not in the module"),
        ({"first.bias": good["first.bias"] * torch.nan}, "NaN in 'first.bias'"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            daemon.push(m, {**good, **change})
    assert_close(daemon.predict(m, x=x)["output"], Mlp()(x))


def test_scopes_and_metrics(start, m, device, x):
    daemon = start(Accumulator, "keep_warm: 0", alone=True)

    def live():
        return daemon.metric("torchd_scope_live_buffers")

    daemon.predict(m, x=torch.ones(4000, 4))
    if device == "cpu":  # scopes own no other memory
        assert daemon.metric("torchd_scope_peak_bytes_sum", model=m) >= 4000 * 8 * 4
    daemon.push(m, Accumulator().state_dict())
    baseline = live()  # at most: the first version may still be on its way out
    for seed in range(4):
        daemon.push(m, Accumulator(seed).state_dict())
        daemon.predict(m, x=x)
    until(lambda: live() <= baseline)
    assert daemon.metric("torchd_scope_escaped_bytes_sum") == 0
    assert daemon.metric("torchd_requests_total", model=m, code="OK") == 5
    assert daemon.metric("torchd_swaps_total", model=m, result="success") == 5
    size = sum(tensor.nbytes for tensor in Accumulator().state_dict().values())
    assert daemon.metric("torchd_weight_bytes", model=m, version="6") == size
    daemon.ctl("unload", m)
    until(lambda: live() == 0)


def test_each_predict_starts_from_the_versions_state_and_is_not_batched(start, m):
    daemon = start(Accumulator, "batching:")
    inputs = torch.randn(100, 2, 4)
    calls = [daemon.call(m, {"x": x}) for x in inputs]
    for x, call in zip(inputs, calls, strict=True):
        assert_close(outputs_of(call.result())["output"], Accumulator()(x))
    assert daemon.ctl("describe", m)["max_batch_size"] == 0


def test_each_stream_keeps_its_own_state_and_version(start, m, x):
    daemon = start(Accumulator, "keep_warm: 0", alone=True)
    streams = [(daemon.stream(m), Accumulator()) for _ in range(3)]
    for turn in range(6):
        for stream, twin in streams:
            chunk = torch.randn(2, 4)
            assert_close(stream.predict(x=chunk)["output"], twin(chunk))
        if turn == 2:
            daemon.push(m, Accumulator(1).state_dict())
            streams.append((daemon.stream(m), Accumulator(1)))
    assert_close(daemon.predict(m, x=x)["output"], Accumulator(1)(x))
    daemon.ctl("unload", m)
    for stream, twin in streams:
        assert_close(stream.predict(x=x)["output"], twin(x))
        stream.close()
    until(lambda: daemon.metric("torchd_scope_live_buffers") == 0)


def test_an_input_can_require_a_kind_and_an_output_can_be_given_one(start, m, x):
    config = """
        kinds: {mel: spectrogram, scores: }
        inputs: {x: {kind: spectrogram}}
        outputs: {output: {kind: scores}}
    """
    daemon = start(Mlp, config)
    response = daemon.call(m, {"x": of_kind(x, "mel")}).result()
    assert kinds_of(response) == {"output": "scores"}
    assert_close(outputs_of(response)["output"], Mlp()(x))
    with refused("INVALID_ARGUMENT", "input 'x' has no kind; expected 'spectrogram'"):
        daemon.predict(m, x=x)
    with refused("INVALID_ARGUMENT", "has the kind 'scores'; expected 'spectrogram'"):
        daemon.predict(m, x=of_kind(x, "scores"))


def test_kinds_pass_through_all_but_compiled_code(start, m, kind, x):
    daemon = start(Accumulator, "kinds: {mel: spectrogram}")
    for given in ("mel", "", "spectrogram", "mel"):
        response = daemon.call(m, {"x": of_kind(x, given)}).result()
        assert kinds_of(response) == {"output": "" if kind == "aotinductor" else given}


def test_inspect_shows_the_tree_and_tensors_of_any_version(start, m, kind):
    daemon = start(Accumulator, "keep_warm: 0")
    daemon.push(m, Accumulator(1).state_dict())
    for version in (1, 2):
        found = daemon.ctl("inspect", m, "--version", version)
        assert [part["path"] for part in found["tree"]] == ["", "first", "second"]
        tensors = {t["name"]: (t["type"]["shape"], t["is_parameter"]) for t in found["tensors"]}
        state = Accumulator().state_dict()
        assert tensors == {name: (list(t.shape), name != "total") for name, t in state.items()}
        [method] = found["methods"]
        assert method["schema"].startswith("forward(")
        assert ("aten::tanh" in method["graph"]) == (kind in ("program", "torchscript"))


def test_a_device_that_libtorch_lacks_is_refused_and_the_model_serves_on(start, m, models, x):
    daemon = start(Mlp)
    (models / m / "torchd.yaml").write_text("device: cuda:99")
    assert "there is no device 'cuda:99'" in until(lambda: daemon.info(m).problem)
    assert_close(daemon.predict(m, x=x)["output"], Mlp()(x))
