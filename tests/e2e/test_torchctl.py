"""torchctl, and through it the C++ client."""

import json
import os
import pty
import socket
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.daemon import Daemon
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN
from tests.support.wire import DTYPES


class Echo(nn.Module):
    def forward(self, x: Tensor):
        return x

    @torch.jit.export
    def widen(self, x: Tensor):
        return x.double()

    @torch.jit.export
    def scalars(self, n: int, scale: float, word: str, sizes: list[int], maybe: bool | None):
        return n * scale, word, sum(sizes), maybe


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    root = tmp_path_factory.mktemp("echo")
    daemon = Daemon(save_model(root / "echo", Echo()), "--state-dir", root / "state")
    yield daemon
    daemon.stop()


def echoed(daemon, value, *flags):
    return daemon.ctl("predict", "echo", f"x={value}", *flags)["outputs"]["output"]


def test_json_output_has_the_documented_form(shared, m, x):
    reply = shared.ctl("predict", m, f"x={x.tolist()}")
    data = reply["outputs"]["output"].pop("data")
    assert reply == {
        "model": m,
        "version": 1,
        "outputs": {"output": {"dtype": "F32", "shape": [2, 3]}},
    }
    assert_close(torch.tensor(data), Mlp()(x).flatten())


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "<i2", ">u2", ">i4", "<i8", "<u8", "<f2", ">f4", "<f8", ">c8"]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_files_as_numpy_saves_them(echo, tmp_path, dtype, order):
    array = np.asarray((np.arange(24).reshape(2, 3, 4) * 5 - 7).astype(dtype), order=order)
    np.save(tmp_path / "x.npy", array)
    output = echoed(echo, tmp_path / "x.npy")
    native = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    assert (DTYPES[output["dtype"]], output["shape"]) == (native.dtype, [2, 3, 4])
    assert (
        output["data"]
        == (torch.view_as_real(native) if native.is_complex() else native).flatten().tolist()
    )


@pytest.mark.parametrize(
    ("text", "dtype", "shape", "data"),
    [
        ("[[1, 2], [3, 4]]", "I64", [2, 2], [1, 2, 3, 4]),
        ("[1, 2.5]", "F32", [2], [1, 2.5]),
        ("[true, false]", "BOOL", [2], [True, False]),
        ("-3", "I64", [], [-3]),
        ("[[], []]", "F32", [2, 0], []),
        ('[NaN, "Infinity", -Infinity]', "F32", [3], ["NaN", "Infinity", "-Infinity"]),
        (
            '{"dtype": "uint64", "shape": [1, 1], "data": [18446744073709551615]}',
            "U64",
            [1, 1],
            [2**64 - 1],
        ),
    ],
)
def test_inline_json(echo, text, dtype, shape, data):
    assert echoed(echo, text) == {"dtype": dtype, "shape": shape, "data": data}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_files_as_editors_save_them(echo, tmp_path, encoding):
    (tmp_path / "x.JSON").write_text("[\r\n\t1.5,\r\n\t2\r\n]\r\n", encoding=encoding)
    assert echoed(echo, tmp_path / "x.JSON")["data"] == [1.5, 2]


def test_a_utf16_json_file_is_refused_with_the_cause(echo, tmp_path):
    (tmp_path / "x.json").write_text("[1.5, 2]\r\n", encoding="utf-16")
    result = echo.run_ctl("predict", "echo", f"x={tmp_path}/x.json")
    assert result.returncode == 1
    assert "must be encoded as UTF-8" in result.stderr


@pytest.mark.parametrize(
    "name", ["F16", "BF16", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"]
)
def test_narrow_floats_round_and_print_as_torch_has_them(echo, name):
    values = torch.cat(
        [torch.randn(200) * 30, torch.randn(200) / 1e3, torch.arange(-64, 64) / 8 + 16]
    )
    expected = values.to(DTYPES[name]).float()
    text = json.dumps({"dtype": name, "data": values.tolist()})
    assert_close(
        torch.tensor(echoed(echo, text, "--method", "widen")["data"]), expected, rtol=0, atol=0
    )
    assert_close(torch.tensor(echoed(echo, text)["data"]), expected, rtol=0, atol=0)


def test_scalars_follow_the_methods_signature(echo):
    inputs = ["n=3", "scale=0.5", "word=123", "sizes=[4, 5]", "maybe=null"]
    outputs = echo.ctl("predict", "echo", "--method", "scalars", *inputs)["outputs"]
    assert [output["value"] for output in outputs.values()] == [1.5, "123", 9, None]


def test_plain_numbers_take_the_dtype_that_the_model_was_traced_with(share, models, m):
    save_model(models / m, torch.jit.trace(Mlp(), torch.zeros(1, 4)))
    data = share().ctl("predict", m, "x=[[1,2,3,4]]")["outputs"]["output"]["data"]
    assert_close(torch.tensor(data), Mlp()(torch.tensor([1.0, 2, 3, 4])))


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        ("[[1, 2], [3]]", "differ in length"),
        ("[1, ", "not valid JSON"),
        ('["a"]', "element 0"),
        ('{"dtype": "U8", "data": [256]}', "U8 cannot hold"),
        ('{"dtype": "I64", "data": [1.5]}', "I64 cannot hold"),
        ('{"dtype": "F16", "data": [1e6]}', "F16 cannot hold"),
        ('{"shape": [3], "data": [1]}', "needs 3 numbers"),
        ("absent.npy", "'absent.npy': No such file"),
        ("picture.png", "neither a .npy or .json file"),
    ],
)
def test_a_bad_value_is_explained(echo, value, phrase):
    result = echo.run_ctl("predict", "echo", f"x={value}")
    assert (result.returncode, result.stdout) == (1, "")
    assert phrase in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["frobnicate"],
        ["describe"],
        ["predict", "echo", "x"],
        ["pull", "echo"],
        ["activate", "echo", "0"],
        ["canary", "echo", "2"],
        ["canary", "echo", "2", "101"],
        ["label", "echo", "stable"],
        ["push", "echo", "file", "--base", "1", "--create"],
    ],
)
def test_wrong_usage_exits_with_2(echo, arguments):
    assert echo.run_ctl(*arguments).returncode == 2


def test_an_unreachable_server_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        env = os.environ | {"TORCHD_SERVER": address}
        result = subprocess.run(
            [BIN / "torchctl", "list"], env=env, capture_output=True, text=True, check=False
        )
    assert result.returncode == 1
    assert f"cannot reach torchd at {address}" in result.stderr


def test_tables_show_metadata_as_text(daemon):
    daemon.push("mlp", Mlp(1).state_dict(), {"note": "\x1b[2Jwiped\nline"})
    assert daemon.run_ctl("list").stdout == "MODEL  STATE    VERSION\nmlp    serving  2\n"
    for command in ("versions", "describe"):
        assert "note=\\x1b[2Jwiped\\nline" in daemon.run_ctl(command, "mlp").stdout


def test_push_and_pull_take_folders_and_a_failed_pull_keeps_the_old_file(shared, m, tmp_path):
    (tmp_path / "in").mkdir()
    safetensors.torch.save_file(Mlp(1).state_dict(), tmp_path / "in/model.safetensors")
    shared.ctl("push", m, tmp_path / "in")
    shared.ctl("pull", m, "-o", f"{tmp_path}/out/")
    assert shared.run_ctl("pull", m, "--version", 9, "-o", tmp_path / "out").returncode == 1
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [
        (tmp_path / "in/model.safetensors").read_bytes()
    ]


def test_transfers_show_progress_only_on_a_terminal(daemon, tmp_path):
    for arguments in (["pull", "mlp", "-o", tmp_path / "file"], ["push", "mlp", tmp_path / "file"]):
        assert daemon.run_ctl(*arguments).stderr == ""
        terminal, program_side = pty.openpty()
        subprocess.run(
            [BIN / "torchctl", "--server", daemon.address, *arguments],
            stderr=program_side,
            check=True,
        )
        os.close(program_side)
        assert "====] 100%" in os.read(terminal, 4096).decode()
        os.close(terminal)


def test_a_checkpoint_pulled_to_standard_output_has_it_to_itself(shared, m):
    command = [BIN / "torchctl", "--server", shared.address, "pull", m, "-o", "-"]
    assert subprocess.check_output(command) == shared.pull(m)


def test_another_clients_request_does_not_choose_the_dtype(serve, models):
    module = Echo()
    module.register_buffer("unused", torch.zeros(1))
    save_model(models / "echo", module)
    daemon = serve()
    daemon.predict("echo", x=torch.ones(1, dtype=torch.bfloat16))
    daemon.push("echo", module.state_dict())
    assert echoed(daemon, "[1000.3]")["data"] == [1000.3]


def test_a_traced_dict_shows_its_keys_and_takes_a_json_object(share, models, m):
    class Ratio(nn.Module):
        def forward(self, f):
            return f["a"] @ f["b"]

    save_model(models / m, torch.jit.trace(Ratio(), {"a": torch.ones(2), "b": torch.ones(2)}))
    daemon = share()
    assert "f.b" in daemon.run_ctl("describe", m).stdout
    assert daemon.ctl("predict", m, 'f={"a": [1, 2], "b": [3.0, 4]}')["outputs"]["output"][
        "data"
    ] == [11]
