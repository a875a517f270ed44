"""--library: a user's own modules, operators, classes and devices."""

import json
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support import toolchain
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.exporting import EAGER_LIBRARY, compile_package, save_as, save_folder
from tests.support.modules import Accumulator, Mlp, Tied, save_model
from tests.support.paths import BIN, EXAMPLE

OPERATORS = BIN / "libtest_operators.so"
DEVICE = BIN / "libtest_device.so"


def test_the_example_builds_against_the_installed_headers(serve, tmp_path):
    prefix, source = tmp_path / "prefix", shutil.copytree(EXAMPLE / "plugin", tmp_path / "plugin")
    toolchain.cmake("--install", BIN.parent, "--prefix", prefix)
    toolchain.cmake(
        *("-S", source, "-B", source / "build", "-G", "Ninja"),
        f"-DCMAKE_CXX_COMPILER={toolchain.compiler()}",
        f"-DCMAKE_C_COMPILER={toolchain.compiler('C')}",
        f"-DCMAKE_PREFIX_PATH={prefix};{toolchain.setting('CMAKE_PREFIX_PATH')}",
        f"-DTorch_DIR={toolchain.setting('Torch_DIR')}",
    )
    toolchain.cmake("--build", source / "build")
    daemon = serve(
        "--library",
        source / "build/libdigits.so",
        path=source / "eager-digits",
        command=[prefix / "bin/torchd"],
    )
    twin = torch.jit.load(EXAMPLE / "digits/model.pt")
    twin.load_state_dict(safetensors.torch.load_file(EXAMPLE / "final.safetensors"))
    x = torch.tensor(json.loads((EXAMPLE / "digits/sample.json").read_text())).float()
    assert_close(daemon.predict("eager-digits", x=x), twin(x))


def test_a_module_that_is_not_declared_stateless_is_cloned_for_each_request(serve, models, x):
    config = {"architecture": "Counter", "start": 10}
    save_folder(models / "m", {"config.json": config, "torchd.yaml": "batching:"})
    daemon = serve("--library", EAGER_LIBRARY, "--workers", "1")
    stream = daemon.stream("m")
    for calls in range(1, 4):
        assert_close(daemon.predict("m", x=x)["output"], x + 11)
        assert_close(stream.predict(x=x)["output"], x + 10 + calls)
    assert daemon.ctl("describe", "m")["max_batch_size"] == 0


def test_a_finalizer_follows_each_swap_and_is_no_write(serve, models, x):
    config = "batching:\ncheckpoint: {optional: scale}"
    files = {"config.json": {"architecture": "Scaled"}, "model.safetensors": Mlp().state_dict()}
    save_folder(models / "m", {**files, "torchd.yaml": config})
    daemon = serve("--library", EAGER_LIBRARY)
    for module in (Mlp(1), Mlp(2)):
        daemon.push("m", module.state_dict())
        assert_close(daemon.predict("m", x=x)["output"], module(x) * module.first.weight.norm())
    assert daemon.ctl("describe", "m")["max_batch_size"] == 8


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("TiedByData", ""),
        ("TiedByAssignment", "checkpoint: {tied: {head.weight: embedding.weight}}"),
    ],
)
def test_either_name_fills_a_tied_weight(serve, models, x, architecture, config):
    files = {"config.json": {"architecture": architecture}, "torchd.yaml": config}
    save_folder(models / "m", {**files, "model.safetensors": Tied(0).state_dict()})
    daemon = serve("--library", EAGER_LIBRARY)
    for seed, name in enumerate(["embedding.weight", "head.weight"], 1):
        daemon.push("m", {name: Tied(seed).head.weight})
        assert_close(daemon.predict("m", x=x)["output"], Tied(seed)(x))


def test_forwards_own_types_name_its_inputs_and_outputs(serve, models, x):
    save_folder(models / "m", {"config.json": {"architecture": "Everything"}})
    daemon = serve("--library", EAGER_LIBRARY)
    inputs = {
        "xs.0": x,
        "xs.1": x + 1,
        "scale": 2,
        "table.a.b": 0.5,
        "text.0": "run",
        "text.1": False,
    }
    outputs = daemon.predict("m", **inputs)
    assert_close([outputs.pop("output.0.0"), outputs.pop("output.0.1")], [x * 2, x * 2 + 2])
    assert outputs == {"output.1.a.b": 0.5, "output.2": "run in eval", "output.3": None}
    assert_close(daemon.predict("m", **{**inputs, "scale": None})["output.0.0"], x)
    empty = {"xs.*": None, "table.*": None, "text.0": "", "text.1": False}
    assert list(daemon.predict("m", **empty)) == ["output.2", "output.3"]
    with refused("INVALID_ARGUMENT", "out of place"):
        daemon.predict("m", **{**inputs, "xs.3": x})
    with refused("INVALID_ARGUMENT", "'text.0' is an int; expected a string"):
        daemon.predict("m", **{**inputs, "text.0": 1})
    with refused("INTERNAL", "no std::exception"):
        daemon.predict("m", **{**inputs, "text.1": True})


def test_an_unknown_architecture_or_option_is_named(serve, models):
    save_folder(models / "a", {"config.json": {"architecture": "Countr"}})
    save_folder(models / "b", {"config.json": {"architecture": "Counter", "strat": 1}})
    daemon = serve("--library", EAGER_LIBRARY, ready=False)
    assert "did you mean 'Counter'" in until(lambda: daemon.info("a").problem)
    assert "'Counter' has no option 'strat'" in until(lambda: daemon.info("b").problem)


def test_a_library_that_cannot_be_loaded_stops_the_start(models, tmp_path):
    copy = shutil.copy(EAGER_LIBRARY, tmp_path / "copy.so")
    for library, phrase in [
        (tmp_path / "absent.so", "No such file"),
        (__file__, "invalid ELF"),
        (copy, "another library has registered 'Mlp'"),
    ]:
        command = [BIN / "torchd", "--library", EAGER_LIBRARY, "--library", library, models]
        result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
        assert result.returncode == 1
        assert f"cannot load the library '{library}': " in result.stderr
        assert phrase in result.stderr


class Cubed(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.sample.cube(x @ self.weight)


class Tallying(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = torch.classes.sample.Tally(5)

    def forward(self) -> int:
        return self.tally.next()


def test_custom_operators_and_classes_are_named_until_their_library_is_given(serve, models, x):
    torch.ops.load_library(OPERATORS)
    torch.library.register_fake("sample::cube", lambda x: torch.empty_like(x))
    cubed = Cubed(4, 4, bias=False)
    save_model(models / "script", cubed)
    save_folder(models / "package", {"model.pt2": compile_package(cubed, keywords={"x": x})})
    save_model(models / "class", Tallying())
    daemon = serve(ready=False)
    for model, missing in [
        ("script", "operator 'sample::cube'"),
        ("package", "operator 'sample::cube'"),
        ("class", "class 'sample.Tally'"),
    ]:
        problem = until(lambda: daemon.info(model).problem)  # noqa: B023
        assert missing in problem
        assert "--library" in problem
    daemon.stop()

    daemon = serve("--library", OPERATORS, "--workers", "1")
    for model in ("script", "package"):
        assert_close(daemon.predict(model, x=x)["output"], cubed(x))
    stream = daemon.stream("class")
    assert [stream.predict()["output"] for _ in range(3)] == [6, 7, 8]
    assert [daemon.predict("class")["output"] for _ in range(3)] == [6, 6, 6]


@pytest.mark.parametrize("kind", ["torchscript", "eager"])
def test_a_model_is_placed_on_a_simulated_accelerator(serve, models, kind, x):
    save_as(kind, models / "m", Accumulator, "device: privateuseone:1")
    save_as(kind, models / "batched", Mlp, "device: privateuseone\nbatching:")
    daemon = serve("--library", EAGER_LIBRARY, "--library", DEVICE)
    assert daemon.ctl("describe", "m")["device"] == "privateuseone:1"
    on_the_cpu = daemon.metric("torchd_scope_live_buffers")
    assert_close(safetensors.torch.load(daemon.pull("m")), Accumulator().state_dict())
    daemon.push("m", Accumulator(1).state_dict())
    until(lambda: daemon.metric("torchd_scope_live_buffers") == on_the_cpu)
    stream, twin = daemon.stream("m"), Accumulator(1)
    for _ in range(4):
        assert_close(daemon.predict("m", x=x)["output"], Accumulator(1)(x))
        assert_close(daemon.predict("batched", x=x)["output"], Mlp()(x))
        assert_close(stream.predict(x=x)["output"], twin(x))
    assert daemon.ctl("describe", "batched")["max_batch_size"] == 8

    for device, phrase in [
        ("privateuseone:2", "LibTorch sees 2"),
        ("gpu", "such as cpu or cuda:0"),
        ("meta", "no device to run on"),
    ]:
        (models / "m/torchd.yaml").write_text(f"device: {device}")
        until(lambda: phrase in daemon.info("m").problem)  # noqa: B023
    (models / "m/torchd.yaml").write_text("device: cpu")
    until(lambda: daemon.info("m").current_version == 3)
    assert_close(daemon.predict("m", x=x)["output"], Accumulator(1)(x))
