"""Following a trainer that writes to a bucket."""

import re
import time

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import torchd
from tests.support import text_models as tm
from tests.support.adapters import save_adapter, with_adapter
from tests.support.credentials import token_of, write_access
from tests.support.daemon import Daemon, until
from tests.support.files import saved, write, write_shards
from tests.support.modules import Mlp, save_model
from tests.support.s3 import BUCKET, Request, environment, error
from tests.support.sentence_models import check_embedding, save_sentence_model


class Trainer:
    def __init__(self, fleet):
        self.s3, self.prefix = fleet.s3, f"{fleet.prefix}-runs"
        self.url = f"s3://{BUCKET}/{self.prefix}"

    def put(self, name, content):
        if isinstance(content, torch.nn.Module):
            content = safetensors.torch.save(content.state_dict())
        self.s3.put(f"{self.prefix}/{name}", content)

    def wait_for_a_later_time(self):
        """An object's time is in whole seconds. What is put next is later than all before it."""
        second = int(time.time())
        until(lambda: int(time.time()) > second)


@pytest.fixture
def trainer(fleet):
    return Trainer(fleet)


def looks(proxy, count=3):
    """Returns when the source has been listed that many times more."""

    def listings():
        return sum("-runs" in query.get("prefix", "") for _, _, query in proxy.seen)

    start = listings()
    until(lambda: listings() >= start + count)


def diverged():
    module = Mlp()
    module.first.weight[0, 0] = torch.nan
    return module


def test_each_checkpoint_becomes_one_version_however_many_replicas_see_it(
    fleet, proxy, trainer, models, x
):
    for step in (2, 9, 10):
        trainer.put(f"step-{step}/model.safetensors", Mlp(step))
    trainer.put("train.log", b"loss")
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}")
    replicas = [fleet.add(*folder, through=proxy, poll="100ms") for folder in ([models], [], [])]
    assert_close(replicas[2].predict("mlp", x=x)["output"], Mlp(10)(x))
    for version, step in enumerate((20, 100, 101), 2):
        trainer.put(f"step-{step}/optimizer.pt", b"not weights")
        looks(proxy)
        trainer.put(f"step-{step}/model.safetensors", Mlp(step))
        fleet.until_all_serve("mlp", version)
        assert_close(replicas[1].predict("mlp", x=x)["output"], Mlp(step)(x))
        if step == 100:
            replicas[0].stop()  # the one with the folder
    trainer.put("step-30/model.safetensors", Mlp(30))
    fleet.add(models)
    looks(proxy, 10)
    assert [event.detail.split(";")[0] for event in replicas[2].events("mlp")] == [
        f"took '{trainer.url}/step-{step}'" for step in (10, 20, 100, 101)
    ]
    assert sum("step-100/model" in path for _, path, _ in proxy.seen) == 1
    assert not any("optimizer" in path for _, path, _ in proxy.seen)

    replicas[1].ctl("rollback", "mlp", "--wait")
    trainer.put("step-200/model.safetensors", Mlp(200))
    until(lambda: 5 in replicas[2].versions("mlp"))
    assert replicas[2].info("mlp").current_version == 3


def test_another_replica_takes_over_from_one_that_died_with_a_claim(fleet, proxy, trainer, models):
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}/*.pt")
    a = fleet.add(models, through=proxy)
    proxy.handle = lambda r: a.process.kill() if r.path.endswith("1.pt") else r.forward()
    trainer.put("1.pt", saved(Mlp(1).state_dict()))
    a.process.wait(60)
    assert fleet.keys("claims") == ["mlp"]
    fleet.add()
    fleet.until_all_serve("mlp", 2)


def test_a_diverged_checkpoint_is_tried_once_and_keeps_no_other_out(
    fleet, proxy, trainer, models, x
):
    trainer.put("1.safetensors", Mlp(1))
    trainer.put("2.safetensors", diverged())
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}/")
    a = fleet.add(models, through=proxy)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(1)(x))
    until(lambda: fleet.envelope("mlp")["manifest"]["followed"].get("refused"))
    proxy.seen.clear()
    b = fleet.add(through=proxy)
    looks(proxy, 10)
    for replica in (a, b):
        assert re.match(f"{trainer.url}/2.safetensors: .*NaN", replica.info("mlp").problem)
    assert not any(path.endswith("2.safetensors") for _, path, _ in proxy.seen)
    trainer.put("2.safetensors", Mlp(2))
    fleet.until_all_serve("mlp", 2)
    until(lambda: a.info("mlp").problem == b.info("mlp").problem == "")
    trainer.put("3.safetensors", diverged())
    until(lambda: a.info("mlp").problem and b.info("mlp").problem)
    fleet.s3.remove(f"{trainer.prefix}/3.safetensors")
    until(lambda: a.info("mlp").problem == b.info("mlp").problem == "")


def test_shards_count_when_all_are_there_and_all_are_new(
    fleet, proxy, trainer, models, tmp_path, x
):
    save_model(models / "mlp", Mlp(), f"source: {{path: {trainer.url}/latest, marker: DONE}}")
    a = fleet.add(models, through=proxy)
    for version in (2, 3):
        files = sorted(write_shards(tmp_path / str(version), Mlp(version).state_dict()).iterdir())
        assert len(files) > 2
        for file in reversed(files):
            looks(proxy)
            assert a.info("mlp").current_version == version - 1
            trainer.put(f"latest/{file.name}", file.read_bytes())
        if version == 2:
            looks(proxy)
            assert a.info("mlp").current_version == 1
            trainer.put("latest/DONE", b"")
        fleet.until_all_serve("mlp", version)
        assert_close(a.predict("mlp", x=x)["output"], Mlp(version)(x))
        trainer.wait_for_a_later_time()


@pytest.mark.parametrize("first", ["step-1", "step-2"])
def test_shards_never_mix_after_a_checkpoint_that_was_refused(
    fleet, proxy, trainer, models, tmp_path, x, first
):
    def overwrite(module, pause, folder="step-2"):
        for file in sorted(write_shards(tmp_path / "set", module.state_dict()).iterdir()):
            trainer.put(f"{folder}/{file.name}", file.read_bytes())
            time.sleep(pause)

    save_model(models / "mlp", Mlp(), f"source: {trainer.url}/step-*")
    a = fleet.add(models, through=proxy)
    overwrite(Mlp(1), 0, first)
    fleet.until_all_serve("mlp", 2)
    trainer.wait_for_a_later_time()
    overwrite(diverged(), 0)
    until(lambda: "NaN" in a.info("mlp").problem)
    time.sleep(4)  # a slow trainer, which pauses longer between checkpoints than within one
    overwrite(Mlp(2), 1.1)
    fleet.until_all_serve("mlp", 3)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))


def test_shards_that_a_writer_left_half_replaced_are_never_taken(fleet, trainer, models, tmp_path):
    folder = save_model(models / "mlp", Mlp(), f"source: {{path: {trainer.url}, marker: DONE}}")
    for file in write_shards(tmp_path / "1", Mlp(1).state_dict()).iterdir():
        trainer.put(file.name, file.read_bytes())
    trainer.wait_for_a_later_time()
    trainer.put("DONE", b"")
    a = fleet.add(models, "--allow-module-upload")
    trainer.wait_for_a_later_time()
    file = min(write_shards(tmp_path / "2", Mlp(2).state_dict()).iterdir())
    trainer.put(file.name, file.read_bytes())
    for name in ("mlp", "new"):
        assert "may be of two checkpoints" in a.refusal("push", "--create", name, folder)
    assert list(a.versions("mlp")) == [1]


def test_a_trainers_final_weights_follow_its_checkpoints(fleet, proxy, trainer, models, x):
    trainer.put("checkpoint-1/model.safetensors", Mlp(1))
    trainer.put("checkpoint-1/DONE", b"")
    save_model(models / "mlp", Mlp(), f"source: {{path: {trainer.url}/, marker: DONE}}")
    a = fleet.add(models, through=proxy)
    trainer.put("model.safetensors", Mlp(2))
    trainer.put("DONE", b"")
    fleet.until_all_serve("mlp", 2)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))
    fleet.s3.remove(f"{trainer.prefix}/model.safetensors")
    looks(proxy, 10)
    assert a.info("mlp").current_version == 2
    listed = {query["prefix"] for _, _, query in proxy.seen if "list-type" in query}
    assert {each for each in listed if not each.startswith(f"{fleet.prefix}/")} == {
        f"{trainer.prefix}/"
    }


def test_a_prefix_gives_only_steps_and_final_weights(fleet, trainer, models, x):
    for seed, name in enumerate(["checkpoint-1", "latest", "tmp-checkpoint-9"], start=1):
        trainer.put(f"{name}/model.safetensors", Mlp(seed))
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}")
    a = fleet.add(models)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(1)(x))
    a.wait_for_log("latest': it is not named like a step")
    trainer.put("checkpoint-2/model.safetensors", Mlp(4))
    fleet.until_all_serve("mlp", 2)
    trainer.put("model.safetensors", Mlp(5))
    fleet.until_all_serve("mlp", 3)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(5)(x))


@pytest.mark.parametrize("name", ["latest/model.safetensors", "last.safetensors"])
def test_what_was_alone_in_a_prefix_keeps_no_later_step_out(fleet, trainer, models, x, name):
    trainer.put(name, Mlp(1))
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}")
    a = fleet.add(models)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(0 if "/" in name else 1)(x))
    trainer.wait_for_a_later_time()
    trainer.put("checkpoint-500/model.safetensors", Mlp(2))
    fleet.until_all_serve("mlp", 2)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))


def test_a_files_marker_is_found_beside_it(fleet, trainer, models, x):
    for step in (1, 2):
        trainer.put(f"step-{step}.safetensors", Mlp(step))
    trainer.put("done.step-1.safetensors", b"")
    save_model(models / "mlp", Mlp(), f"source: {{path: '{trainer.url}/step-*', marker: 'done.*'}}")
    assert_close(fleet.add(models).predict("mlp", x=x)["output"], Mlp(1)(x))


def test_an_uploaded_model_takes_its_sources_weights(fleet, proxy, trainer, models, tmp_path, x):
    trainer.put("1.safetensors", Mlp(1))
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}/")
    a = fleet.add(models, "--allow-module-upload", through=proxy)
    trainer.put("2.safetensors", diverged())
    edited = save_model(tmp_path / "edited", Mlp(), f"source: {trainer.url}/\nmax_queue: 9")
    assert (
        f"took '{trainer.url}/1.safetensors'" in a.ctl("push", "--create", "mlp", edited)["notes"]
    )
    looks(proxy, 10)
    assert list(a.versions("mlp")) == [1, 2]
    assert_close(a.predict("mlp", x=x)["output"], Mlp(1)(x))


def test_a_labelled_version_that_is_lost_does_not_stop_the_following(fleet, trainer, models):
    trainer.put("1.safetensors", Mlp(1))
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}/")
    a = fleet.add(models)
    a.ctl("label", "mlp", "old", 1)
    trainer.put("2.safetensors", Mlp(2))
    fleet.until_all_serve("mlp", 2)
    fleet.s3.remove(f"{fleet.prefix}/files/mlp/{a.versions('mlp')[1].digest}.1")
    a.stop()
    assert "behind" in fleet.add().info("mlp").problem
    trainer.put("3.safetensors", Mlp(3))
    fleet.until_all_serve("mlp", 3)


@pytest.mark.parametrize("mode", ["--state-dir", "--read-only"])
def test_a_lone_daemon_follows_a_bucket_too(proxy, trainer, models, state, mode, x):
    trainer.put("1.safetensors", Mlp(1))
    folder = save_model(models / "mlp", Mlp(), f"source: {trainer.url}/*.safetensors")
    flags = [mode, state] if mode == "--state-dir" else [mode]
    daemon = Daemon(models, *flags, "--poll-interval", "20ms", env=environment(proxy.endpoint))
    try:
        assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))
        proxy.handle = lambda _: error(403, "AccessDenied")
        until(lambda: "source: cannot list" in daemon.info("mlp").problem)
        proxy.handle = Request.forward
        until(lambda: daemon.info("mlp").problem == "")
        trainer.put("2.safetensors", Mlp(2))
        until(lambda: daemon.info("mlp").current_version == 2)
        (folder / "torchd.yaml").write_text(f"source: {trainer.url}/*.safetensors\nmax_queue: 9")
        until(lambda: daemon.info("mlp").current_version == 3)
        assert_close(daemon.predict("mlp", x=x)["output"], Mlp(2)(x))
    finally:
        daemon.stop()


def test_only_an_admin_of_all_models_can_name_a_bucket(fleet, trainer, seed, tmp_path):
    entries = {"root": {"roles": "admin"}, "team": {"roles": "admin", "models": ["mlp"]}}
    a = fleet.add(seed, "--access-file", write_access(tmp_path / "access.yaml", **entries))
    trainer.put("1.safetensors", Mlp(1))
    team, root = (torchd.Client(a.address, token=token_of(name)) for name in ("team", "root"))
    with team, root:
        with pytest.raises(torchd.PermissionDeniedError, match="admin for all models"):
            team.load("mlp", {"source": trainer.url})
        root.load("mlp", {"source": trainer.url})
        until(lambda: team.describe("mlp").version.origin == "source")


def test_a_shard_whose_upload_began_before_the_marker_is_not_vouched_for(
    fleet, proxy, trainer, models, tmp_path, x
):
    save_model(models / "mlp", Mlp(), f"source: {{path: {trainer.url}/latest, marker: DONE}}")
    old, new = (
        sorted(write_shards(tmp_path / str(seed), Mlp(seed).state_dict(), size=170).iterdir())
        for seed in (1, 2)
    )
    for file in old:
        trainer.put(f"latest/{file.name}", file.read_bytes())
    trainer.wait_for_a_later_time()
    # What S3 shows once this upload is done and the second is not.
    trainer.put(f"latest/{new[0].name}", new[0].read_bytes())
    place = {"Bucket": BUCKET, "Key": f"{trainer.prefix}/latest/{new[1].name}"}
    client = trainer.s3.client
    place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]
    trainer.wait_for_a_later_time()
    trainer.put("latest/DONE", b"")
    a = fleet.add(models, through=proxy, ready=False)
    assert "may be of two checkpoints" in until(lambda: a.info("mlp").problem)
    part = client.upload_part(**place, PartNumber=1, Body=new[1].read_bytes())
    parts = {"Parts": [{"ETag": part["ETag"], "PartNumber": 1}]}
    client.complete_multipart_upload(**place, MultipartUpload=parts)
    trainer.wait_for_a_later_time()
    trainer.put("latest/DONE", b"")
    assert a.ctl("load", "mlp")["version"] == 1
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))


def test_adapters_in_a_bucket_go_on_the_model_s_weights(fleet, trainer, models, tmp_path, x):
    folder = save_model(models / "mlp", Mlp(), f"source: {trainer.url}")
    write(folder / "model.safetensors", (base := Mlp(1)).state_dict())
    for step in (1, 2):
        adapter = save_adapter(base, tmp_path / str(step), step, target_modules=["first"])
        for name in ("adapter_model.safetensors", "adapter_config.json"):
            trainer.put(f"checkpoint-{step}/{name}", (adapter / name).read_bytes())
        member = fleet.add(models)
        fleet.until_all_serve("mlp", step)
        assert_close(member.predict("mlp", x=x)["output"], with_adapter(base, adapter)(x))


def test_a_folder_in_a_bucket_is_taken_whole_or_refused(fleet, trainer, models, x):
    folder = save_model(models / "mlp", Mlp(), f"source: {trainer.url}/step-*")
    (folder / "config.json").write_text('{"model_type": "mlp", "heads": 2}')
    a = fleet.add(models)
    trainer.put("step-1/config.json", b'{"model_type": "mlp", "heads": 4}')
    trainer.put("step-1/model.safetensors", Mlp(1))
    until(lambda: "heads (4, not 2)" in a.info("mlp").problem)
    trainer.put("step-2/adapter_config.json", b'{"peft_type": "IA3"}')
    trainer.put("step-2/adapter_model.safetensors", Mlp(2))
    trainer.put("step-2/model.safetensors", Mlp(2))
    until(lambda: "'IA3' is not supported" in a.info("mlp").problem)
    trainer.put("step-3/config.json", b'{"transformers_weights": "best.safetensors"}')
    trainer.put("step-3/model.safetensors", Mlp(3))
    trainer.put("step-3/best.safetensors", Mlp(4))
    fleet.until_all_serve("mlp", 2)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(4)(x))
    trainer.wait_for_a_later_time()
    trainer.put("step-0/model.safetensors", Mlp(5))
    until(lambda: "step-0" in "".join(a.info("mlp").passed_over))


def test_no_file_is_chosen_while_the_config_that_names_the_weights_is_out_of_reach(
    fleet, proxy, trainer, models, x
):
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}")
    a = fleet.add(models, through=proxy)
    proxy.handle = lambda r: error(403, "Denied") if r.path.endswith("config.json") else r.forward()
    trainer.put("step-1/config.json", b'{"transformers_weights": "best.safetensors"}')
    trainer.put("step-1/model.safetensors", Mlp(1))
    trainer.put("step-1/best.safetensors", Mlp(2))
    until(lambda: "config.json" in a.info("mlp").problem)
    looks(proxy)
    assert a.info("mlp").current_version == 1
    proxy.handle = Request.forward
    fleet.until_all_serve("mlp", 2)
    assert_close(a.predict("mlp", x=x)["output"], Mlp(2)(x))
    proxy.seen.clear()
    looks(proxy)
    assert not any(path.endswith("step-1/config.json") for _, path, _ in proxy.seen)


def test_dense_steps_and_distributed_checkpoints_come_from_a_bucket(
    fleet, trainer, models, tmp_path, x
):
    save_sentence_model(models / "text")
    (models / "text/torchd.yaml").write_text(f"source: {trainer.url}/text")
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}/mlp")
    tuned = save_sentence_model(tmp_path / "runs/text/step-1", 1, width=12, pooling="cls")
    dcp.save(Mlp(1).state_dict(), checkpoint_id=tmp_path / "runs/mlp/step-1", no_dist=True)
    for file in sorted((tmp_path / "runs").glob("*/step-1/**/*")):
        if file.is_file():
            trainer.put(str(file.relative_to(tmp_path / "runs")), file.read_bytes())
    member = fleet.add(models)
    until(lambda: member.ctl("describe", "text")["methods"][0]["outputs"][-1]["shape"][1] == 12)
    check_embedding(member, "text", tuned)
    assert_close(member.predict("mlp", x=x)["output"], Mlp(1)(x))


def test_a_folder_that_is_named_like_a_checkpoint_is_not_one(fleet, trainer, models, x):
    trainer.put("step-1/net.pt", saved(Mlp(1).state_dict()))
    for step in (1, 2):
        trainer.put(f"step-{step}/last.ckpt/meta.pt", saved(Mlp(2).state_dict()))
    save_model(models / "mlp", Mlp(), f"source: {trainer.url}")
    assert_close(fleet.add(models).predict("mlp", x=x)["output"], Mlp(1)(x))


def test_a_checkpoint_brings_its_tokenizer_even_a_late_one(fleet, trainer, models, tmp_path):
    tm.save_embedder(models / "m")
    (models / "m/torchd.yaml").write_text(f"source: {trainer.url}")
    first, second = fleet.add(models, poll="100ms"), fleet.add(poll="100ms")
    step = tm.save_embedder(tmp_path / "step", seed=1)
    tm.edit_json(step / "tokenizer_config.json", do_lower_case=False)
    trainer.put("step-1/model.safetensors", (step / "model.safetensors").read_bytes())
    until(lambda: first.info("m").current_version == 2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        trainer.put(f"step-1/{name}", (step / name).read_bytes())
    until(
        lambda: (
            second.call("m", {"text": "Hi"}, method="tokenize").result().outputs[6].string_value
            == "[UNK]"
        )
    )
    expected = tm.sentence_transformer(step).encode(["Hi"])
    tm.assert_near(second.predict("m", text="Hi")["embedding"], expected)
