"""The ways to push, and to see what a push did."""

import hashlib
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.files import exactly, metadata_of, saved, write, write_shards
from tests.support.load import under_load
from tests.support.modules import Mlp, Tied, save_holder, save_model
from tests.support.relay import Relay
from tests.support.wire import admin_pb, model_pb


def test_a_dry_run_reports_the_fit_and_the_change_and_changes_nothing(daemon, state, tmp_path):
    new = Mlp().state_dict() | {"second.bias": Mlp().second.bias + 0.5}
    file = write(tmp_path / "w", {f"module.{k}": v for k, v in new.items()}, {"step": "9"})
    before = contents_of(state)
    with under_load(daemon, "mlp", {1: Mlp()}):
        change = daemon.ctl("push", "mlp", file, "--dry-run", "--request-id", "a", "--label", "x")
        text = daemon.run_ctl("push", "mlp", file, "--dry-run").stdout
        with refused("INVALID_ARGUMENT", "is missing"):
            daemon.push("mlp", {"first.bias": torch.zeros(8)}, dry_run=True)
    assert (change["dry_run"], change["version"]) == (True, 2)
    assert "without 'module.'" in change["notes"][0]
    assert [tensor["name"] for tensor in change["diff"]["tensors"]] == ["second.bias"]
    assert "version 2 would be serving (was 1); nothing was changed" in text
    assert "1 of 4 tensors changed" in text
    assert contents_of(state) == before
    assert daemon.metric("torchd_swaps_total") == 0
    assert not daemon.ctl("push", "mlp", file, "--request-id", "a")["replayed"]


def test_a_dry_run_does_not_disturb_downloads_of_the_version_that_it_would_remove(share, models, m):
    weights = nn.Linear(1024, 1024).state_dict()
    save_model(models / m, nn.Linear(1024, 1024), "retention: {max_versions: 3}")
    daemon = share()
    daemon.push(m, weights)
    daemon.push(m, weights | {"bias": torch.zeros(1024)})

    def dry_runs():
        return [
            daemon.push(m, weights | {"bias": torch.ones(1024)}, dry_run=True) for _ in range(20)
        ]

    with ThreadPoolExecutor() as pool:
        changes = pool.submit(dry_runs)
        while not changes.done():
            daemon.pull(m, 1, tensors=["bias"])
    assert all("removed version 1" in change.notes for change in changes.result())


def test_a_staged_version_keeps_its_message_and_gets_no_traffic(daemon, serve, tmp_path, x):
    file, start = write(tmp_path / "w", Mlp(1).state_dict()), time.time()
    message = 'lr "1e-3"\n\x1b[2J ünï'
    with under_load(daemon, "mlp", {1: Mlp()}) as load:
        assert daemon.ctl("push", "mlp", file, "--stage", "-m", message, "--label", "next")[
            "staged"
        ]
        daemon.ctl("resume", "mlp")
        load.wait()
    daemon.stop()
    daemon = serve()
    info = daemon.versions("mlp")[2]
    assert (info.state, info.message, info.labels) == (
        model_pb.VERSION_STATE_STAGED,
        message,
        ["next"],
    )
    assert start - 1 <= info.created.ToMilliseconds() / 1000 <= time.time()
    for command in (["versions"], ["describe", "--version", "next"], ["watch", "--no-follow"]):
        assert "\\n\\x1b[2J ünï" in daemon.run_ctl(command[0], "mlp", *command[1:]).stdout
    daemon.ctl("activate", "mlp", "next")
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))


def test_a_partial_push_is_laid_over_its_base(daemon, serve, state, x):
    base = {f"module.{name}": tensor for name, tensor in Mlp(1).state_dict().items()}
    daemon.push("mlp", saved({"step": 1, "owner": "a", "state_dict": base}))
    modules = {2: Mlp(1), 3: Mlp(1), 4: Mlp()}
    modules[3].second = modules[4].second = Mlp(2).second.half().float()
    head = {f"second.{name}": t.half() for name, t in modules[3].second.state_dict().items()}
    with under_load(daemon, "mlp", modules) as load:
        notes = daemon.push("mlp", head, {"step": "2"}, partial=True).notes
        assert notes[-1] == "updated 2 of the 4 tensors of version 2"
        assert set(load.wait()) == {3}
        daemon.push("mlp", head, partial=True, base_version=1)
        assert set(load.wait()) == {4}
        before = contents_of(state)
        for code, phrase, tensors, fields in [
            ("INVALID_ARGUMENT", "--partial", head, {"partial": False}),
            ("INVALID_ARGUMENT", "'second.bais' is not in", {"second.bais": torch.ones(3)}, {}),
            ("INVALID_ARGUMENT", "expected F32[3]", {"second.bias": torch.ones(1)}, {}),
            ("INVALID_ARGUMENT", "NaN", {"second.bias": torch.full((3,), torch.nan)}, {}),
            ("INVALID_ARGUMENT", "none of", {}, {}),
            ("NOT_FOUND", "no version 9", head, {"base_version": 9}),
        ]:
            with refused(code, phrase):
                daemon.push("mlp", tensors, **{"partial": True} | fields)
        assert contents_of(state) == before
    daemon.stop()
    daemon = serve()
    assert_close(daemon.predict("mlp", x=x)["output"], modules[4](x))
    assert metadata_of(daemon.pull("mlp", 3)) == {"step": "2", "owner": "a", "format": "pt"}
    assert len(list((state / "store/mlp/blobs").iterdir())) == 5  # module, config, three weights


def test_partial_pushes_at_once_all_count(share, models, m):
    tensors = {f"t{i}": torch.randn(3) for i in range(12)}
    save_holder(models / m, tensors)
    daemon = share()
    with ThreadPoolExecutor(12) as pool:
        changes = pool.map(
            lambda n: daemon.push(m, {n: tensors[n]}, {n: ""}, partial=True), tensors
        )
        assert sorted(change.version for change in changes) == list(range(2, 14))
    assert_close(daemon.predict(m), tensors)
    assert set(metadata_of(daemon.pull(m))) == {*tensors, "format"}


def test_a_partial_push_of_one_tied_name_updates_both(share, models, m, x):
    save_model(models / m, Tied(0))
    daemon = share()
    daemon.push(m, {"head.weight": Tied(1).head.weight}, partial=True)
    assert_close(daemon.predict(m, x=x)["output"], Tied(1)(x))
    assert_close(safetensors.torch.load(daemon.pull(m)), Tied(1).state_dict())


def test_a_pull_gives_the_fitted_form_or_only_the_named_tensors(shared, m, tmp_path):
    half = Mlp(1).half().state_dict()
    shared.push(m, {f"module.{name}": tensor for name, tensor in half.items()}, {"k": "v"})

    def pull(*options):
        shared.ctl("pull", m, *options, "-o", tmp_path / "out")
        return (tmp_path / "out").read_bytes()

    wide = {name: tensor.float() for name, tensor in half.items()}
    assert exactly(safetensors.torch.load(pull("--fitted"))) == exactly(wide)
    assert metadata_of(pull("--fitted")) == {"k": "v", "format": "pt"}
    assert pull("--tensor", "module.first.bias") == safetensors.torch.save(
        {"module.first.bias": half["first.bias"]}, {"k": "v"}
    )
    named = safetensors.torch.load(pull("--tensor", "first.*", "--tensor", "second.bias"))
    assert set(named) == {"first.weight", "first.bias", "second.bias"}
    refusal = shared.refusal("pull", m, "--fitted", "--tensor", "frist.bias", "-o", tmp_path / "x")
    assert "did you mean 'first.bias'" in refusal
    assert not (tmp_path / "x").exists()


def test_a_diff_has_pythons_figures(shared, m, models):
    old, new = Mlp(1).state_dict(), Mlp(1).state_dict()
    new["first.weight"][2:4] += torch.randn(2, 4)
    new["second.bias"] *= 1.01
    shared.push(m, old, {"step": "1", "gone": "x", "same": "y"})
    wrapped = {f"module.{name}": tensor for name, tensor in new.items()}
    shared.push(m, saved({"model": wrapped, "step": 2, "same": "y"}), labels=["new"])
    diff = shared.ctl("diff", m, 2, "new")
    assert (diff["unchanged_tensors"], diff["module_changed"], diff["config"]) == (2, False, [])
    assert [tensor["name"] for tensor in diff["tensors"]] == ["first.weight", "second.bias"]
    for tensor in diff["tensors"]:
        before = old[tensor["name"]].double()
        change = new[tensor["name"]].double() - before
        assert tensor["changed_values"] == change.count_nonzero()
        assert tensor["largest_change"] == pytest.approx(change.abs().max().item())
        assert tensor["relative_change"] == pytest.approx((change.norm() / before.norm()).item())
    assert diff["metadata"] == [
        {"key": "format", "after": "pt"},
        {"key": "gone", "before": "x"},
        {"key": "step", "before": "1", "after": "2"},
    ]
    text = shared.run_ctl("diff", m, 2, 3).stdout
    assert ["second.bias", "F32[3]", "3"] in [line.split()[:3] for line in text.splitlines()]

    other = Mlp(1)
    other.second, other.third = nn.Linear(8, 5, bias=False), nn.Linear(1, 1, bias=False)
    save_model(models / m, other, "batching: {max_wait: 2ms}")
    shared.ctl("load", m)
    text = " ".join(shared.run_ctl("diff", m, 2).stdout.split())
    for phrase in (
        "the module changed",
        "F32[3] removed",
        "F32[3,8] -> F32[5,8]",
        "F32[1,1] added",
    ):
        assert phrase in text
    assert "batching.max_wait 0 2ms" in text
    assert "no version 9" in shared.refusal("diff", m, 1, 9)


def large_tensors(dtype=torch.float32):
    layers = {f"layer{i}": torch.randn(100, 200).to(dtype) for i in range(100)}
    return layers | {"table": torch.randn(20_000, 100).to(dtype)}


@pytest.mark.parametrize("form", ["safetensors", "bfloat16", "shards", "torch.save", "old"])
def test_only_what_the_server_lacks_crosses_the_wire(share, models, m, tmp_path, form):
    tensors = large_tensors(torch.bfloat16 if form == "bfloat16" else torch.float32)
    save_holder(models / m, tensors)
    daemon = share()

    def push(step, *options):
        path = tmp_path / step
        if form == "shards":
            write_shards(path, tensors, size="5MB", metadata={"step": step})
        elif form in ("torch.save", "old"):
            zipped = form == "torch.save"
            torch.save(
                {"step": step, "model": tensors}, path, _use_new_zipfile_serialization=zipped
            )
        else:
            write(path, tensors, {"step": step})
        with Relay(daemon.address) as relay:
            daemon.ctl("push", m, path, *options, server=relay.address)
        assert exactly(daemon.predict(m)) == exactly(tensors)
        return relay.sent / sum(tensor.nbytes for tensor in tensors.values())

    assert push("1") > 1
    tensors["layer7"] = torch.randn_like(tensors["layer7"])
    tensors["table"][5000:5200] += 1
    assert push("a longer name moves every byte") < 0.08
    assert push("whole", "--whole") > 1


def chunks_of(data, bits):
    """Cuts by the rule in admin.proto."""
    anchors = np.flatnonzero(np.frombuffer(data, np.uint8)[:-7] == 5)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))[anchors]
    cuts, start = anchors[words * np.uint64(0x9E3779B97F4A7C15) < 2 ** (72 - bits)], 0
    while start < len(data):
        limit = min(start + 2 ** (bits + 3), len(data))
        allowed = cuts[(cuts >= start + 2 ** (bits - 2)) & (cuts + 8 <= limit)]
        end = int(allowed[0]) if len(allowed) else limit
        yield data[start:end]
        start = end


def test_a_chunk_that_only_has_a_stored_ones_key_is_sent_after_all(serve, models, tmp_path):
    weights = torch.randint(256, (2**19,), dtype=torch.uint8)
    weights[300_000:300_064] = 0
    daemon = serve(path=save_holder(models / "m", {"w": weights}))
    daemon.push("m", {"w": weights})
    before = daemon.pull("m")
    # CRC-32's own polynomial, which leaves the checksum as it was.
    weights[300_030:300_035] = torch.tensor([0x41, 0x06, 0x71, 0xDB, 0x01])
    safetensors.torch.save_file({"w": weights}, tmp_path / "w.safetensors")
    after = (tmp_path / "w.safetensors").read_bytes()
    assert zlib.crc32(after) == zlib.crc32(before)
    assert daemon.ctl("push", "m", tmp_path / "w.safetensors")["received_bytes"] == len(after)
    assert daemon.pull("m") == after


def test_another_client_can_cut_the_same_chunks(share, models, m):
    tensors = large_tensors() | {"zeros": torch.zeros(100_000)}
    save_holder(models / m, tensors)
    daemon, data = share(), safetensors.torch.save(tensors)
    daemon.push(m, data)
    listed = daemon.admin.ListChunks(admin_pb.ListChunksRequest(model=m))
    assert listed.files[0].sha256 == hashlib.sha256(data).hexdigest()
    assert listed.files[0].chunks == b"".join(
        struct.pack("<III", len(chunk), zlib.crc32(chunk[:256]), zlib.crc32(chunk))
        for chunk in chunks_of(data, listed.bits)
    )


def test_a_push_sends_everything_when_the_stored_file_turns_out_damaged(
    serve, models, state, tmp_path
):
    tensors = large_tensors()
    save_holder(models / "m", tensors)
    daemon, file = serve(), write(tmp_path / "w", tensors)
    daemon.ctl("push", "m", file)
    assert daemon.ctl("push", "m", file)["received_bytes"] == 0
    with (state / "store/m/blobs" / daemon.versions("m")[2].digest).open("r+b") as blob:
        blob.seek(10**6)
        blob.write(b"damage")
    assert daemon.ctl("push", "m", file)["reused_bytes"] == 0
    assert daemon.pull("m") == file.read_bytes()


def test_a_push_whose_answer_is_lost_is_retried_and_makes_one_version(shared, m, tmp_path):
    file = write(tmp_path / "w", Mlp(1).state_dict())
    with Relay(shared.address, cut_at_reply=m.encode()) as relay:
        change = shared.ctl("push", m, file, "--if-current", 1, server=relay.address)
    assert relay.connections == 2
    assert (change["version"], list(shared.versions(m))) == (2, [1, 2])


def test_a_request_id_that_is_used_again_with_other_files_is_refused(shared, m):
    shared.push(m, Mlp(1).state_dict(), request_id="a")
    with refused("INVALID_ARGUMENT", "'a' was already used for: push, with other files"):
        shared.push(m, Mlp(2).state_dict(), request_id="a")
    assert list(shared.versions(m)) == [1, 2]
