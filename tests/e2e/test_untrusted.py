"""Names, paths and files that come from outside stay data."""

import json
import os
import pickle
import re

import pytest
import torch

from tests.support.checks import contents_of, refused
from tests.support.modules import Mlp, save_model
from tests.support.surface import RPCS, rest_request, try_route, try_rpc
from tests.support.wire import admin_pb, predict_request

Part = admin_pb.UploadModelRequest
NASTY = 'a\r\nX-Forged: 1\n2026 INFO forged\x1b[2J\x9b\u202e"{}'
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|^2026 INFO forged|^X-Forged", re.M)


@pytest.fixture
def daemon(serve, models):
    save_model(models / "mlp", Mlp())
    return serve("--allow-module-upload", "--log-requests", "all")


def create(daemon, model, files):
    parts = [Part(start={"model": model})]
    for name, data in files.items():
        parts += [Part(file={"name": name}), Part(data=data)]
    daemon.admin.UploadModel(iter(parts))


def test_no_name_reaches_outside_the_folders(daemon, models, tmp_path):
    outside = save_model(tmp_path / "outside", Mlp(1))
    (outside / "x.json").write_text("[[1.0, 2, 3, 4]]")
    torch.save(Mlp(1).state_dict(), outside / "shard.pt")
    module, before = (models / "mlp/model.pt").read_bytes(), contents_of(tmp_path)
    for place in (str(outside), "../outside", "../../outside", "mlp/../../outside"):
        found = {name for name in RPCS if try_rpc(daemon.channel, name, place) == "OK"}
        name_no_model = {
            "ServerLive",
            "ServerReady",
            "ServerMetadata",
            "RepositoryIndex",
            "ListModels",
            "GetMemory",
            "GetFleet",
        }
        assert found == name_no_model | {"ChooseFiles", "ModelReady", "ModelStreamInfer"}
        escaped = place.replace("/", "%2F")
        assert try_route(daemon, f"POST /v2/repository/models/{escaped}/load")[0] == 404
        assert try_route(daemon, f"GET /{escaped}%2Fx.json")[0] == 404
        index = {"weight_map": dict.fromkeys(Mlp().state_dict(), f"{place}/shard.pt")}
        with refused("INVALID_ARGUMENT", "outside"):
            daemon.push("mlp", json.dumps(index).encode())
        for name, data in (
            (f"{place}/written", b"x"),
            ("torchd.yaml", f"samples: [{{x: {place}/x.json}}]".encode()),
            ("torchd.yaml", f"source: {place}/*.pt".encode()),
        ):
            with refused("INVALID_ARGUMENT"):
                create(daemon, "new", {"model.pt": module, name: data})
    assert contents_of(tmp_path) == before


def test_no_request_names_a_library(daemon, models):
    files = {"model.pt": (models / "mlp/model.pt").read_bytes(), "torchd.yaml": b"library: a.so"}
    with refused("INVALID_ARGUMENT", "library"):
        create(daemon, "new", files)
    with refused("INVALID_ARGUMENT"):
        daemon.push("mlp", files["model.pt"])
    body = {"parameters": {"config": "{}", "file:1/model.pt": "AAAA"}}
    assert try_route(daemon, "POST /v2/repository/models/mlp/load", body)[0] in (400, 501)
    assert list(daemon.versions("mlp")) == [1]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_runs_no_code(daemon, tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / "trap.pt"
    torch.save(
        {"model": Mlp(1).state_dict(), "trap": Trap()}, file, _use_new_zipfile_serialization=zipped
    )
    assert daemon.push("mlp", file.read_bytes()).version == 2
    with refused("INVALID_ARGUMENT"):
        daemon.push("mlp", pickle.dumps(Trap()))
    assert not (tmp_path / "ran").exists()
    torch.load(file, weights_only=False)
    assert (tmp_path / "ran").exists()


def test_text_stays_text_and_unknown_names_make_no_series(daemon, x):
    def series():
        return {(sample.name, *sample.labels.items()) for sample in daemon.samples()}

    def misname(text):
        for name in RPCS:
            try_rpc(daemon.channel, name, text)
        for fields in ({"label": text}, {"method": text}):
            daemon.inference.Predict.future(
                predict_request("mlp", {text: x}, request_id=text, **fields)
            ).exception()
        escaped = "".join(f"%{byte:02x}" for byte in text.encode())
        return try_route(
            daemon, f"POST /v2/models/{escaped}/infer", rest_request(x) | {"id": text}
        )[1]

    misname("first")
    known = series()
    assert "X-Forged" in json.loads(misname(NASTY))["error"]
    assert series() == known

    daemon.push("mlp", Mlp(1).state_dict(), {NASTY: NASTY}, message=NASTY, request_id=NASTY)
    shown = [daemon.refusal("describe", NASTY)]
    for command in (["describe"], ["versions"], ["diff", 1, 2], ["watch", "--no-follow"]):
        shown.append(daemon.run_ctl(command[0], "mlp", *command[1:]).stdout)
    daemon.stop()
    for text in (*shown, daemon.log()):
        assert "X-Forged" in text
        assert not CONTROL.search(text), text
