"""Real architectures on the device that --device names, or else on the CPU and a simulated device.

Nothing here is downloaded.
"""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support import architectures as a
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.devices import SIMULATED, flags_for, save_classifier, wrapped
from tests.support.exporting import MODULE_KINDS
from tests.support.modules import Mlp, save_model
from tests.support.wire import outputs_of

CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # which TF32 would miss
TEXT = {
    "Bert": a.TEXT,
    "Roberta": a.TEXT,
    "MPNet": a.TEXT,
    "ModernBert": a.MODERNBERT,
    "Qwen3": a.DECODER,
}
IMAGES = {"ResNet": a.STAGES | {"embedding_size": 8}, "ViT": a.VISION}
PADDING = "batching:\ninputs: {input_ids: {pad: {value: 0}}, attention_mask: {pad: {value: 0}}}"


def pytest_generate_tests(metafunc):
    if not metafunc.config.getoption("--device") and "start" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu", SIMULATED])


def classifier(family, seed=0):
    task = "Sequence" if family in TEXT else "Image"
    return a.tiny(f"{family}For{task}Classification", seed, **(TEXT | IMAGES)[family], num_labels=5)


def images(rows):
    return a.noise("pixel_values", rows, 3, 32, 32)


@pytest.fixture
def start(share, models, m, device):
    def start(kind, model, example, config="batching:"):
        if device == SIMULATED and kind in ("torchscript", "aotinductor"):
            pytest.skip("Python cannot trace or compile on the simulated device")
        save_classifier(kind, models / m, model, example, device, config)
        daemon = share(*flags_for(device), "--workers", 1)
        assert daemon.ctl("describe", m)["device"] == device
        return daemon

    return start


def check_in_batches(daemon, m, model, requests):
    """Sends all the requests at once, and again until some have shared a batch."""
    expected = [wrapped(model)(**inputs) for inputs in requests]

    def shares_a_batch():
        calls = [daemon.call(m, inputs) for inputs in requests]
        assert_close([outputs_of(call.result()) for call in calls], expected, **CLOSE)
        assert "one by one" not in daemon.log()
        sizes = [daemon.metric(f"torchd_batch_size_{part}", model=m) for part in ("sum", "count")]
        return sizes[0] > sizes[1]

    until(shares_a_batch)


def check_swap(daemon, m, old, new, inputs, kind):
    weights = (new if kind == "eager" else wrapped(new)).state_dict()
    daemon.push(m, weights)
    assert_close(daemon.predict(m, **inputs), wrapped(new)(**inputs), **CLOSE)
    assert_close(safetensors.torch.load(daemon.pull(m)), dict(weights), rtol=0, atol=0)
    daemon.ctl("rollback", m)
    assert_close(daemon.predict(m, **inputs), wrapped(old)(**inputs), **CLOSE)


@pytest.mark.parametrize(
    ("family", "kind"), [("ViT", "eager"), *(("ResNet", kind) for kind in MODULE_KINDS)]
)
def test_an_image_model_batches_and_swaps(start, m, family, kind):
    model = classifier(family)
    daemon = start(kind, model, images(2))
    check_in_batches(daemon, m, model, [images(rows) for rows in (1, 2, 3) * 8])
    check_swap(daemon, m, model, classifier(family, seed=1), images(2), kind)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("Bert", "program"), ("Bert", "torchscript"), *((family, "eager") for family in TEXT)],
)
def test_a_text_model_batches_different_lengths_and_swaps(start, m, family, kind):
    model = classifier(family)
    daemon = start(kind, model, a.tokens(2, 12), "" if kind == "eager" else PADDING)
    requests = [a.tokens(rows, length) for length in range(4, 13) for rows in (1, 2)]
    check_in_batches(daemon, m, model, requests)
    check_swap(daemon, m, model, classifier(family, seed=1), a.tokens(2, 9), kind)


def test_a_built_in_text_model_masks_the_padding_of_requests_without_a_mask(start, m):
    model = classifier("Bert")
    daemon = start("eager", model, a.tokens(2, 12))
    requests = [{"input_ids": torch.randint(3, 59, (1, length))} for length in range(1, 25)]
    calls = [daemon.call(m, inputs) for inputs in requests]
    for inputs, call in zip(requests, calls, strict=True):
        assert_close(outputs_of(call.result())["logits"], model(**inputs).logits, **CLOSE)


@pytest.mark.parametrize("kind", ["program", "torchscript", "eager"])
def test_a_token_out_of_range_fails_only_its_request(start, m, kind):
    model, good = classifier("Bert"), a.tokens(2, 12)
    daemon = start(kind, model, good)
    for token in (60, -1):
        with refused("INVALID_ARGUMENT"):
            daemon.predict(m, **good | {"input_ids": torch.full((2, 12), token)})
        assert_close(daemon.predict(m, **good), wrapped(model)(**good), **CLOSE)


@pytest.mark.usefixtures("device")
def test_the_daemon_sees_the_gpus_that_python_sees(share, models, m):
    count = torch.cuda.device_count()
    save_model(models / m, Mlp(), f"device: cuda:{count}")
    daemon = share(ready=False)
    reason = f"LibTorch sees {count} of type CUDA" if torch.version.cuda else "built without CUDA"
    assert reason in until(lambda: daemon.info(m).problem)


@pytest.mark.usefixtures("device")
def test_the_daemon_has_one_libtorch_and_one_openmp_runtime(shared):
    with open(f"/proc/{shared.process.pid}/maps") as maps:
        files = {line.split()[-1] for line in maps}
    for names in (["/libtorch_cpu."], ["/libgomp", "/libomp", "/libiomp"]):
        assert len([file for file in files if any(name in file for name in names)]) == 1
