"""What crosses the wire in a push, and what happens when the wire or the store fails."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import safetensors.torch
import torch

import torchd
from tests.support.modules import Mlp, save_holder
from tests.support.relay import Relay
from tests.support.wire import admin_grpc, admin_pb, inference_grpc
from torchd._chunks import chunks_of, key_of
from torchd._sources import FileSource

MIB = 2**20


@pytest.fixture
def tensors():
    return {"table": torch.randn(6000, 1024), "zeros": torch.zeros(MIB), "head": torch.randn(MIB)}


@pytest.fixture
def large(serve, models, tensors):
    """Serves `tensors`, as version 2 of "m"."""
    save_holder(models / "m", tensors)
    daemon = serve()
    daemon.push("m", tensors)
    return daemon


def test_only_what_changed_is_sent(large, connect, tensors):
    tensors["table"][3000:3080] += 1
    expected = safetensors.torch.save(tensors, {"step": "1"})
    changed, seen = 80 * 1024 * 4, []
    with Relay(large.address) as relay, connect(relay) as client:
        change = client.push("m", tensors, metadata={"step": 1}, progress=lambda *n: seen.append(n))
        print(f"{changed} of {len(expected)} bytes changed, and {relay.sent} were sent")
        assert changed < change.received_bytes < relay.sent < 2 * changed
        assert change.received_bytes + change.reused_bytes == len(expected)
        assert seen == sorted(seen)
        assert seen[-1] == (len(expected), len(expected))
        assert large.pull("m") == expected
        assert client.push("m", tensors, metadata={"step": 1}).received_bytes == 0
        assert client.push("m", tensors, whole=True).reused_bytes == 0
        torch.testing.assert_close(dict(client.pull("m")), tensors, rtol=0, atol=0)


def test_files_are_cut_as_the_daemon_cuts_them(large, connect, tensors, tmp_path):
    client, path = connect(large), tmp_path / "step.pt"
    awkward = torch.frombuffer(bytearray(b"PK\3\4\5" * 9000 + b"\5" * 300_000), dtype=torch.uint8)
    torch.save({"model": tensors, "awkward": awkward}, path)
    change = client.push("m", path)
    assert change.reused_bytes > 20 * change.received_bytes
    listed = large.admin.ListChunks(admin_pb.ListChunksRequest(model="m"))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    [stored] = [file.chunks for file in listed.files if file.sha256 == digest]
    source = FileSource(path.name, path, allow_sparse=False)
    assert b"".join(map(key_of, chunks_of(source, listed.bits))) == stored
    source.close()


@pytest.mark.parametrize("harm", ["removed", "damaged"])
def test_everything_is_sent_if_a_stored_file_is_no_good(large, connect, tensors, state, harm):
    large.admin.ListChunks(admin_pb.ListChunksRequest(model="m"))  # it remembers the chunks
    table = tensors["table"][0].numpy().tobytes()
    [stored] = [blob for blob in state.glob("store/m/blobs/*") if table in blob.read_bytes()]
    if harm == "removed":
        stored.unlink()
    else:
        stored.chmod(0o600)
        with stored.open("r+b") as file:
            file.seek(10 * MIB)
            file.write(b"damage")
    tensors["head"] += 1
    seen = []
    change = connect(large).push("m", tensors, progress=lambda done, _: seen.append(done))
    assert (change.version, change.reused_bytes) == (3, 0)
    assert seen != sorted(seen), "there was no second attempt"
    assert large.pull("m") == safetensors.torch.save(tensors)


def test_an_early_refusal_of_a_large_push_keeps_its_reason(serve, models, connect, tensors):
    save_holder(models / "m", {"a": torch.ones(1)})
    client = connect(serve("--max-upload-size", "1MiB"))
    for _ in range(3):
        with pytest.raises(torchd.NotFoundError, match="nope"):
            client.push("nope", tensors)
        with pytest.raises(torchd.ResourceExhaustedError, match="--max-upload-size"):
            client.push("m", tensors)


def test_a_push_that_fails_here_makes_no_version(large, connect, tensors, tmp_path):
    client, path = connect(large), tmp_path / "step.safetensors"
    safetensors.torch.save_file(tensors, path)

    def overwrite(done, total):
        with path.open("ab") as file:
            file.write(b"more")

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(torchd.DataLossError, match="written to while"):
        client.push("m", path, whole=True, progress=overwrite)
    with pytest.raises(KeyboardInterrupt):
        client.push("m", tensors, progress=interrupt)
    with pytest.raises(torchd.DeadlineExceededError):
        client.push("m", tensors, timeout=0)
    assert client.push("m", tensors).version == 3


def test_a_push_whose_answer_is_lost_makes_one_version(daemon, connect):
    state = Mlp(1).bfloat16().state_dict()
    expected = safetensors.torch.save(state)

    def train_on(*_):
        state["first.bias"] += 1

    with Relay(daemon.address, cut_at_reply=b"widened") as relay, connect(relay) as client:
        change = client.push("mlp", state, progress=train_on)
    assert (relay.connections, change.version, change.replayed) == (2, 2, False)
    assert list(daemon.versions("mlp")) == [1, 2]
    assert daemon.pull("mlp") == expected


def test_a_rollback_whose_answer_is_lost_goes_back_once(daemon, connect):
    for seed in (1, 2):
        daemon.push("mlp", Mlp(seed).state_dict())
    with Relay(daemon.address, cut_at_reply=b"mlp") as relay, connect(relay) as client:
        assert client.rollback("mlp").version == 2
    assert (relay.connections, daemon.info("mlp").current_version) == (2, 2)


def test_an_error_has_the_id_that_makes_a_repeat_safe(daemon, connect):
    with Relay(daemon.address, cut_at_reply=b"widened") as relay, connect(relay) as client:
        with pytest.raises((torchd.UnavailableError, torchd.DeadlineExceededError)) as caught:
            client.push("mlp", Mlp(1).half(), timeout=2)  # too short to wait and retry
        change = connect(daemon).push("mlp", Mlp(1).half(), request_id=caught.value.request_id)
    assert (change.version, list(daemon.versions("mlp"))) == (2, [1, 2])


class Meddler(admin_grpc.AdminServicer, inference_grpc.InferenceServicer):
    """Passes calls on to a daemon. It notes predictions, and flips a bit of each download."""

    def __init__(self, daemon):
        self.daemon, self.requests = daemon, []
        self.server = grpc.server(ThreadPoolExecutor(1))
        admin_grpc.add_AdminServicer_to_server(self, self.server)
        inference_grpc.add_InferenceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Predict(self, request, context):
        self.requests.append(request)
        return self.daemon.inference.Predict(request)

    def DownloadStateDict(self, request, context):
        for part in self.daemon.admin.DownloadStateDict(request):
            if part.data:
                part.data = part.data[:-1] + bytes([part.data[-1] ^ 1])
            yield part


@pytest.fixture
def meddler(daemon):
    meddler = Meddler(daemon)
    yield meddler
    meddler.server.stop(0).wait()


def test_damage_on_the_way_down_is_caught(meddler, connect, tmp_path):
    client = connect(meddler)
    with pytest.raises(torchd.DataLossError, match="SHA-256"):
        client.pull("mlp", fitted=True)
    with pytest.raises(torchd.DataLossError, match="SHA-256"):
        client.download("mlp", tmp_path / "out/weights")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_prediction_carries_its_request_id(meddler, connect, x):
    connect(meddler).predict("mlp", x=x, request_id="order-7")
    assert [request.request_id for request in meddler.requests] == ["order-7"]
