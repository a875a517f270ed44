"""Published models answer as Python's torch does, before and after their checkpoints are pushed."""

import pytest
import torch
from torch.testing import assert_close

from tests.support import real_models
from tests.support.modules import save_model


def resnet_inputs():
    shapes = (1, 3, 64, 64), (3, 3, 48, 80), (2, 3, 224, 224)
    return [{"x": torch.randn(shape)} for shape in shapes]


def minilm_inputs():
    return (
        real_models.tokenize("Traced on these two.", "One of them is padded to fit the other."),
        real_models.tokenize(
            "Weights are a live resource.",
            "Hello",
            "A third, longer than either of the two before it, to be padded against.",
        ),
        real_models.tokenize("Hello " * 100),
    )


def assert_answers_as(daemon, module, inputs):
    expected = module(**inputs)
    expected = expected if isinstance(expected, dict) else {"output": expected}
    assert_close(daemon.predict("model", **inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "build", "make_inputs"),
    [
        (real_models.RESNET, real_models.resnet, resnet_inputs),
        (real_models.MINILM, real_models.minilm, minilm_inputs),
    ],
    ids=["resnet18", "minilm"],
)
def test_answers_as_torch_does_through_swaps(serve, models, tmp_path, name, build, make_inputs):
    published, other = build(), build(pretrained=False)
    # Each load runs the model many times on the first two, so only the last is of full size.
    traced_with, inputs, full_size = make_inputs()
    save_model(models / "model", real_models.trace(published, traced_with), "batching:")
    save_model(models / "other", real_models.trace(other, traced_with))
    daemon = serve()
    assert_answers_as(daemon, published, traced_with)
    assert_answers_as(daemon, published, inputs)

    daemon.push("model", daemon.pull("other"))
    assert_answers_as(daemon, other, inputs)
    with pytest.raises(AssertionError):
        assert_answers_as(daemon, published, inputs)

    checkpoint = real_models.published_checkpoint(name)
    assert daemon.ctl("push", "model", checkpoint)["version"] == 3
    assert_answers_as(daemon, published, inputs)
    assert daemon.ctl("describe", "model")["max_batch_size"] == 8
    assert " layers in fp32" in daemon.ctl("describe", "model")["optimization"]
    daemon.ctl("pull", "model", "-o", tmp_path / "pulled")
    assert (tmp_path / "pulled").read_bytes() == checkpoint.read_bytes()

    # Over a module that never held the published weights, and after a restart.
    daemon.ctl("push", "other", checkpoint)
    daemon.stop()
    daemon = serve()
    assert_answers_as(daemon, published, inputs)
    assert_close(daemon.predict("other", **inputs), daemon.predict("model", **inputs))
    assert_answers_as(daemon, published, full_size)
