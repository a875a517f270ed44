"""sentence-transformers folders with more than pooling, through each way that they can arrive."""

import json
import shutil

import pytest

import torchd
from tests.support.architectures import TEXT, tiny
from tests.support.daemon import until
from tests.support.real_models import library
from tests.support.sentence_models import check_embedding, save_sentence_model


def move_encoder(folder):
    """As sentence-transformers saved a model before its version 2."""
    (folder / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "sentence_bert_config.json"):
        shutil.move(folder / name, folder / "0_Transformer")
    steps = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([steps[0] | {"path": "0_Transformer"}, *steps[1:]])
    )


@pytest.mark.parametrize("form", ["plain", "pickled", "encoder in a subfolder"])
def test_dense_steps_are_served_pushed_and_uploaded(serve, models, tmp_path, form):
    def save(folder, seed, **options):
        model = save_sentence_model(folder, seed, pickled=form == "pickled", **options)
        if "subfolder" in form:
            move_encoder(folder)
        return model

    first = save(models / "m", 0)
    daemon = serve("--allow-module-upload")
    check_embedding(daemon, "m", first)
    second = save(tmp_path / "second", 1, width=12, pooling="cls")
    daemon.ctl("push", "m", tmp_path / "second")
    check_embedding(daemon, "m", second)
    daemon.ctl("push", "new", tmp_path / "second", "--create")
    check_embedding(daemon, "new", second)
    third = save(tmp_path / "third", 2, width=12, pooling="cls")
    with torchd.Client(daemon.address) as client:
        client.push("m", tmp_path / "third")
        check_embedding(daemon, "m", third)
        client.push("m", second.state_dict())
        check_embedding(daemon, "m", second)
    daemon.ctl("pull", "new", "--output", tmp_path / "pulled")
    daemon.stop()
    daemon = serve()
    check_embedding(daemon, "m", second)


def test_a_followed_trainer_brings_its_dense_steps(share, models, m, tmp_path):
    save_sentence_model(models / m)
    (models / m / "torchd.yaml").write_text("source: runs")
    daemon = share()
    tuned = save_sentence_model(tmp_path / "step-1", 1)
    (models / m / "runs").mkdir()
    (tmp_path / "step-1").rename(models / m / "runs/step-1")
    until(lambda: daemon.info(m).current_version == 2)
    check_embedding(daemon, m, tuned)


def test_weights_without_the_dense_steps_are_refused(share, models, m, tmp_path):
    model = save_sentence_model(models / m)
    daemon = share()
    tiny("BertModel", 1, **TEXT).save_pretrained(tmp_path / "encoder")
    assert "'2_Dense.linear.weight' is missing" in daemon.refusal("push", m, tmp_path / "encoder")
    model.add_adapter(library("peft").LoraConfig())
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    assert "saved with a Dense step" in daemon.refusal("push", m, tmp_path / "adapter")


@pytest.mark.parametrize("first", ["model.safetensors", "2_Dense/model.safetensors"])
@pytest.mark.parametrize("place", ["", "runs/step-1"])
def test_a_folder_that_is_half_saved_again_is_not_served(share, models, m, tmp_path, place, first):
    old, new = save_sentence_model(models / m), save_sentence_model(tmp_path / "new", 1)
    if place:
        shutil.copytree(models / m, tmp_path / "old")
        shutil.copytree(tmp_path / "old", models / m / place)
        (models / m / "torchd.yaml").write_text("source: runs")
    daemon = share()
    shutil.copy(tmp_path / "new" / first, models / m / place / first)
    until(lambda: "some shards have changed, but not yet" in daemon.info(m).problem)
    check_embedding(daemon, m, old)
    shutil.copytree(
        tmp_path / "new", models / m / place, dirs_exist_ok=True, copy_function=shutil.copy
    )
    until(lambda: daemon.info(m).current_version == 2)
    check_embedding(daemon, m, new)
