"""The daemon chooses a folder's files, and neither side gives the other its disk."""

import enum
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import safetensors.torch

import torchd
from tests.support.checks import refused
from tests.support.credentials import bearer, write_access
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN
from tests.support.wire import admin_grpc, admin_pb


def choose(daemon, metadata=(), **fields):
    return daemon.admin.ChooseFiles(admin_pb.ChooseFilesRequest(**fields), metadata=metadata)


def choose_among(daemon, files, **fields):
    """Plays a client whose folder has `files`, by name."""
    entries = {}
    while (reply := choose(daemon, entries=entries, **fields)).wanted:
        for name, size in reply.wanted.items():
            entries[name] = {"exists": True, "names": list(files)} if name == "." else {}
            if name in files:
                entries[name] = {"exists": True, "size": len(files[name])}
                entries[name]["head"] = files[name][:size]
    return {file.name: file.path for file in reply.files}


def test_the_daemon_does_not_look_at_its_own_disk(daemon, tmp_path):
    folder = save_model(tmp_path / "real", Mlp())
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "secret.safetensors"}}))
    for whole_model in (False, True):
        with refused("NOT_FOUND", "real"):
            choose_among(daemon, {}, folder=str(folder), whole_model=whole_model)
    assert list(choose_among(daemon, {}, folder=str(folder), file=index.name)) == [index.name]
    with refused("INVALID_ARGUMENT", "relative"):
        choose(daemon, file=str(index))


def test_weights_in_a_subfolder_keep_their_path_only_in_a_whole_model(daemon):
    files = {"config.json": b'{"transformers_weights": "ema/w.bin"}', "ema/w.bin": b"\0"}
    assert choose_among(daemon, files) == {"w.bin": "ema/w.bin"}
    assert choose_among(daemon, files, whole_model=True) == {name: name for name in files}


def test_what_the_daemon_asks_for_is_bounded(daemon):
    def with_steps(count):
        text = json.dumps([{"path": str(step)} for step in range(count)]).encode()
        return {"modules.json": {"exists": True, "size": len(text), "head": text}}

    large = {f"{step}/config.json": {"exists": True, "size": 2**24} for step in range(20)}
    for entries in (with_steps(100_001), with_steps(20) | large):
        with refused("RESOURCE_EXHAUSTED", "name the checkpoint's file"):
            choose(daemon, entries=entries)


def test_choosing_needs_the_role_of_the_upload(serve, models, tmp_path):
    save_model(models / "mlp", Mlp())
    access = write_access(tmp_path / "access.yaml", team={"roles": "admin", "models": ["mlp"]})
    daemon = serve("--access-file", access)
    assert choose(daemon, bearer("team"), model="mlp").wanted
    for fields in ({"model": "other"}, {"model": "mlp", "whole_model": True}):
        with refused("PERMISSION_DENIED"):
            choose(daemon, bearer("team"), **fields)


def test_both_clients_send_the_files_that_a_utf16_config_names(serve, connect, tmp_path, x):
    folder = save_model(tmp_path / "modèle", Mlp())
    (folder / "torchd.yml").write_text("samples: [{x: ./a/b/c/d/e/x.npy}]", "utf-16")
    (folder / "a/b/c/d/e").mkdir(parents=True)
    np.save(folder / "a/b/c/d/e/x.npy", x.numpy())
    daemon = serve("--allow-module-upload")
    assert connect(daemon).create("a", folder / "model.pt").version == 1
    assert daemon.ctl("push", "b", f"{folder}/", "--create")["version"] == 1


@pytest.mark.parametrize("name", ["best\u3000v2.safetensors", "best\udcff.safetensors"])
def test_a_checkpoint_with_an_odd_name_still_makes_a_folder_ambiguous(
    client, daemon, tmp_path, name
):
    folder = tmp_path / "run"
    folder.mkdir()
    for each in (name, "old.safetensors"):
        (folder / each).write_bytes(safetensors.torch.save(Mlp(1).state_dict()))
    with pytest.raises(torchd.InvalidArgumentError, match="name the checkpoint's file"):
        client.push("mlp", folder)
    assert "name the checkpoint's file" in daemon.run_ctl("push", "mlp", folder).stderr


def test_hidden_shards_do_not_let_the_weights_that_they_replaced_through(client, daemon, tmp_path):
    folder, state = tmp_path / "run", Mlp(2).state_dict()
    (folder / ".s").mkdir(parents=True)
    safetensors.torch.save_file(Mlp(1).state_dict(), folder / "model.safetensors")
    os.utime(folder / "model.safetensors", (1, 1))
    safetensors.torch.save_file(state, folder / ".s/a.safetensors")
    index = {"weight_map": dict.fromkeys(state, ".s/a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(torchd.InvalidArgumentError, match="is hidden"):
        client.push("mlp", folder)
    assert "is hidden" in daemon.run_ctl("push", "mlp", folder).stderr


def test_a_string_enum_in_a_config_is_its_value(client):
    class Name(str, enum.Enum):  # noqa: UP042
        X = "features"

    client.load("mlp", config={"inputs": {"x": {"rename": Name.X}}})
    assert [value.name for value in client.describe("mlp").methods[0].inputs] == ["features"]


class Nosy(admin_grpc.AdminServicer):
    """Asks about `names`, and then for the upload of `sends`."""

    def __init__(self):
        self.names, self.sends, self.seen = [], "", []

    def ChooseFiles(self, request, context):
        if not self.names:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")
        if not request.entries:
            return admin_pb.ChooseFilesResponse(wanted=dict.fromkeys([".", *self.names], 100))
        self.seen.append({name: e.names for name, e in request.entries.items() if e.exists})
        return admin_pb.ChooseFilesResponse(files=[{"path": self.sends, "name": "a"}])


@pytest.fixture
def nosy():
    nosy, server = Nosy(), grpc.server(ThreadPoolExecutor(1))
    admin_grpc.add_AdminServicer_to_server(nosy, server)
    nosy.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield nosy
    server.stop(0).wait()


def torchctl_error(server, path):
    command = [BIN / "torchctl", "--server", server.address, "push", "m", path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_a_client_offers_nothing_hidden_or_outside_its_folder(nosy, connect, tmp_path):
    folder = tmp_path / "folder"
    (folder / ".keys").mkdir(parents=True)
    for name in ("outside", "folder/.keys/key", "folder/shown"):
        (tmp_path / name).write_text("text")
    for name in ("../outside", str(tmp_path / "outside"), ".keys/key", "./.keys"):
        for nosy.names in ([name], ["shown", name]):
            with pytest.raises(torchd.InvalidArgumentError, match="hidden, or outside"):
                connect(nosy).push("m", folder)
            assert "hidden, or outside" in torchctl_error(nosy, folder)
    assert nosy.seen == []
    nosy.names, nosy.sends = ["shown"], ".keys/key"
    with pytest.raises(torchd.InvalidArgumentError, match="hidden, or outside"):
        connect(nosy).push("m", folder)
    assert "hidden, or outside" in torchctl_error(nosy, folder)
    assert nosy.seen == [{".": ["shown"], "shown": []}] * 2


def test_a_lone_checkpoint_does_not_offer_its_folder(nosy, connect, tmp_path):
    nosy.names = ["other"]
    safetensors.torch.save_file(Mlp().state_dict(), tmp_path / "step-1.safetensors")
    with pytest.raises(torchd.UnimplementedError):  # the upload itself
        connect(nosy).push("m", tmp_path / "step-1.safetensors")
    assert "not implemented" in torchctl_error(nosy, tmp_path / "step-1.safetensors")
    assert nosy.seen == []


def test_an_older_daemon_is_named_as_the_cause(nosy, connect, tmp_path):
    with pytest.raises(torchd.UnimplementedError, match="torchd is older than this client"):
        connect(nosy).push("m", tmp_path)
    assert "torchd is older than this client" in torchctl_error(nosy, tmp_path)
