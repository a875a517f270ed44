"""TorchScript: what is reported at load, `inspect` and `export`."""

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.daemon import until
from tests.support.exporting import EAGER_LIBRARY, save_as
from tests.support.modules import Lstm, Mlp, Tied, save_model

MEANT = "allow_train_mode: true"


class NoForward(nn.Module):
    @torch.jit.export
    def encode(self, x: Tensor) -> Tensor:
        return x + 1

    @torch.jit.export
    def place(self, x: Tensor, device: torch.device) -> Tensor:
        return x.to(device)


def test_methods_are_listed_and_an_unsupported_type_is_reported_at_load(share, models, m, x):
    save_model(models / m, NoForward())
    daemon = share(ready=False)
    assert "no method 'forward'; the methods are: 'encode', 'place'" in until(
        lambda: daemon.info(m).problem
    )
    (models / m / "torchd.yaml").write_text("method: place")
    until(lambda: "'device' has the type Device" in daemon.info(m).problem)
    (models / m / "torchd.yaml").write_text("method: encode")
    daemon.wait_for_log("WARNING.*method 'place' cannot be called: 'device' has the type Device")
    until(lambda: daemon.info(m).current_version)
    assert_close(daemon.predict(m, x=x)["output"], x + 1)


def test_a_module_that_was_saved_under_a_latin_1_name_serves(share, models, m, x):
    file = save_model(models / m, Mlp()) / "model.pt"
    data = file.read_bytes()
    assert b"model/data.pkl" in data
    file.write_bytes(data.replace(b"model/", b"mod\xe8l/"))
    assert_close(share().predict(m, x=x)["output"], torch.jit.load(file)(x))


class Noisy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("layer", "training", "warning"),
    [
        (nn.Dropout(0.5), True, "aten::dropout in train mode, so its answers are random"),
        (nn.BatchNorm1d(4), True, "aten::batch_norm in train mode"),
        (Noisy(), False, "aten::randn_like, so its answers are random"),
        (nn.Dropout(0.5), False, None),
        (nn.Dropout(0.0), True, None),
        (nn.BatchNorm1d(4, track_running_stats=False), False, None),
        (nn.LSTM(4, 4), True, None),
    ],
)
def test_a_model_traced_in_train_mode_or_random_is_reported(
    share, models, m, x, layer, training, warning
):
    module = nn.Sequential(nn.Linear(4, 4), layer).train(training)
    save_model(models / m, torch.jit.trace(module, x, check_trace=False), MEANT)
    daemon = share()
    daemon.push(m, module.state_dict())
    warnings = daemon.ctl("describe", m)["warnings"]
    if warning is None:
        assert warnings == []
    else:
        assert warning in warnings[0]
        assert warning in daemon.log()
        assert warning in daemon.run_ctl("describe", m).stdout


class Branching(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x: Tensor, flag: bool = True) -> Tensor:
        return self.child(x) if flag else x


def test_scripted_code_is_reported_only_where_it_is_random_in_eval_mode(serve, models, x):
    save_model(
        models / "traced_child",
        Branching(torch.jit.trace(nn.Dropout(), x, check_trace=False)),
        MEANT,
    )
    save_model(models / "branch", Branching(Noisy()), "samples: [{x: [1.0, 2]}]")
    layers = [nn.TransformerEncoderLayer(4, 2, 8), nn.BatchNorm1d(4), nn.Dropout(), nn.RReLU()]
    save_model(models / "fine", nn.Sequential(*layers))
    daemon = serve()
    assert "aten::dropout in train mode" in daemon.ctl("describe", "traced_child")["warnings"][0]
    assert "one request got different ones" in daemon.ctl("describe", "branch")["warnings"][0]
    assert daemon.ctl("describe", "fine")["warnings"] == []


def test_inspect_for_people(share, models, m):
    save_model(models / m, nn.Sequential(Tied(0)))
    lines = [" ".join(line.split()) for line in share().run_ctl("inspect", m).stdout.splitlines()]
    assert "head torch.nn.modules.linear.Linear" in lines
    assert "0.head.weight F32[10,4] parameter, tied to 0.embedding.weight" in lines
    assert "forward(Tensor input) -> Tensor" in lines
    assert any('prim::CallMethod[name="forward"]' in line for line in lines)


@pytest.mark.parametrize("cls", [Mlp, Lstm, Tied])
def test_export_writes_any_versions_weights_for_torch_to_load(share, models, m, tmp_path, x, cls):
    (models / m).mkdir()
    torch.jit.script(cls(1)).save(models / m / "model.pt", _extra_files={"labels.txt": "cat\ndog"})
    daemon = share()
    for seed in (2, 3, 4):
        daemon.push(m, cls(seed).state_dict())
    for version in (1, 2, 4):
        daemon.ctl("export", m, "--version", version, "-o", tmp_path)
        extra = {"labels.txt": ""}
        exported = torch.jit.load(tmp_path / "model.pt", _extra_files=extra)
        assert_close(exported(x), cls(version)(x))
        assert_close(exported.state_dict(), cls(version).state_dict())
        assert all(parameter.requires_grad for parameter in exported.parameters())
        assert (exported.training, extra) == (False, {"labels.txt": b"cat\ndog"})


def test_an_eager_module_is_exported_as_its_config(serve, models, tmp_path):
    save_as("eager", models / "m", Mlp)
    serve("--library", EAGER_LIBRARY).ctl("export", "m", "-o", f"{tmp_path}/out/")
    assert (tmp_path / "out/config.json").read_text() == (models / "m/config.json").read_text()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)


class ReadsInBranches(Pair):
    def forward(self, x):
        x = self.a(x) if x.sum() > 0 else self.b(self.a(x))
        for _ in range(x.size(0)):
            x = self.b(x)
        return self.a(self.b(x))


class ReplacesASubmodule(Pair):
    def replace(self):
        self.a = self.b

    def forward(self, x):
        x = self.a(x)
        self.replace()
        return self.a(x)


@pytest.mark.parametrize("kind", [ReadsInBranches, ReplacesASubmodule])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_read_of_a_submodule_finds_the_one_that_is_there(share, models, m, x, kind, sign):
    module, x = kind(), sign * x.abs()
    save_model(models / m, module)
    assert_close(share().predict(m, x=x)["output"], module(x))
