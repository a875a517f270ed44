"""Assets are stored, pushed, pulled, compared and rolled back with the weights."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import transformers

import torchd
from tests.support import text_models as tm
from tests.support.adapters import save_adapter, with_adapter
from tests.support.daemon import until
from tests.support.text_models import TEXTS, assert_near, edit_json, encoded, photo


def cased(folder):
    """The same vocabulary then gives other ids for most texts."""
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    return folder


def check(client, folder, version=None):
    got = client.predict("m", text=TEXTS, version=version)["embedding"]
    assert_near(got, tm.sentence_transformer(folder).encode(TEXTS))


@pytest.fixture
def first(models, tmp_path):
    """A copy of the served folder."""
    return shutil.copytree(tm.save_embedder(models / "m"), tmp_path / "first")


def test_a_push_brings_its_tokenizer_and_a_rollback_and_a_restart_keep_each_versions_own(
    serve, first, models, connect, tmp_path
):
    daemon, second = serve(), cased(tm.save_embedder(tmp_path / "second", seed=1))
    client = connect(daemon)
    client.push("m", second)
    check(client, second)
    changed = {each.key: (each.before, each.after) for each in client.diff("m", 1, 2).assets}
    assert changed == {"tokenizer_config.json: do_lower_case": ("true", "false")}
    assert "do_lower_case" in daemon.run_ctl("diff", "m", 1, 2).stdout
    client.rollback("m")
    check(client, first)
    daemon.stop()
    shutil.rmtree(models / "m")
    client = connect(serve())
    check(client, first)
    client.activate("m", 2)
    check(client, second)


def test_weights_alone_keep_the_assets_and_a_folder_replaces_only_the_groups_that_it_has(
    serve, first, connect, tmp_path
):
    client, second = connect(serve()), tm.save_embedder(tmp_path / "second", seed=1)
    client.push("m", safetensors.torch.load_file(second / "model.safetensors"))
    check(client, second)
    (bare := tmp_path / "bare").mkdir()
    for name in ("model.safetensors", "config.json"):
        shutil.copy(first / name, bare)
    shutil.copy(tm.tokenizer_files(tm.MINILM) / "vocab.txt", bare)
    client.push("m", bare)
    names = [file.name for file in client.describe("m").version.assets]
    assert "vocab.txt" in names
    assert "modules.json" in names
    assert "tokenizer.json" not in names
    assert_near(
        client.predict("m", text="Hi")["embedding"], tm.sentence_transformer(first).encode(["Hi"])
    )


def test_an_unchanged_tokenizer_is_neither_sent_nor_stored_again(serve, first, tmp_path):
    daemon, size = serve(), (first / "tokenizer.json").stat().st_size
    edit_json(first / "config_sentence_transformers.json", prompts={"query": "find: "})
    assert daemon.ctl("push", "m", first)["received_bytes"] < size / 4
    assert daemon.versions("m")[2].added_bytes < size / 4


@pytest.mark.parametrize("tool", ["torchctl", "python"])
def test_a_pulled_folder_is_whole_and_python_loads_it(serve, first, connect, tmp_path, tool):
    daemon, target = serve(), tmp_path / "pulled"

    def pull():
        if tool == "python":
            return connect(daemon).download("m", f"{target}/")
        result = daemon.run_ctl("pull", "m", "--output", f"{target}/")
        if result.returncode:
            raise torchd.FailedPreconditionError(result.stderr)

    pull()
    for file in filter(lambda path: path.is_file(), first.rglob("*")):
        assert (target / file.relative_to(first)).read_bytes() == file.read_bytes()
    check(connect(daemon), target)
    (target / "added_tokens.json").write_text('{"new": 30522}')
    with pytest.raises(torchd.FailedPreconditionError, match="'added_tokens.json', which is not"):
        pull()


def test_a_created_model_has_its_assets(serve, models, connect, tmp_path):
    client = connect(serve("--allow-module-upload"))
    client.create("m", folder := tm.save_embedder(tmp_path / "new"))
    check(client, folder)


def test_an_edit_in_the_folder_changes_only_its_group(serve, first, models, connect, tmp_path):
    daemon, second = serve(), cased(tm.save_embedder(tmp_path / "second", seed=1))
    client = connect(daemon)
    client.push("m", second)
    for folder in (second, models / "m"):
        edit_json(folder / "sentence_bert_config.json", max_seq_length=12)
    until(lambda: daemon.info("m").current_version == 3)
    check(client, second)


def test_an_edit_in_the_folder_is_not_put_on_weights_that_came_with_their_own_tokenizer(
    serve, first, models, connect, tmp_path
):
    daemon, second = serve(poll="0"), cased(tm.save_embedder(tmp_path / "second", 1, "cls"))
    daemon.ctl("push", "m", second)
    edit_json(models / "m/tokenizer_config.json", note="edited")
    edit_json(models / "m/config_sentence_transformers.json", prompts={"query": "q: "})
    assert daemon.ctl("load", "m")["version"] == 2
    assert "changed tokenizer files are not used" in daemon.log()
    check(connect(daemon), second)


def test_a_tokenizer_that_came_with_refused_weights_is_not_taken_without_them(
    serve, first, models, connect
):
    daemon, weights = serve(poll="0"), models / "m/model.safetensors"
    spoiled = {name: x * np.nan for name, x in safetensors.torch.load_file(weights).items()}
    safetensors.torch.save_file(spoiled, weights)
    cased(models / "m")
    assert "NaN" in daemon.refusal("load", "m")
    weights.unlink()
    daemon.run_ctl("load", "m")
    check(connect(daemon), first)


def test_a_removed_group_goes_when_a_person_asks(serve, models, connect):
    tm.save_bert(models / "m", "ForSequenceClassification", num_labels=3)
    (models / "m/index_to_name.json").write_text('["x", "x", "x"]')
    daemon = serve(poll="0")
    assert connect(daemon).predict("m", text="a")["label"] == ["x"]
    (models / "m/index_to_name.json").unlink()
    daemon.ctl("load", "m")
    assert connect(daemon).predict("m", text="a")["label"][0].startswith("LABEL_")


def test_a_push_cannot_turn_a_reranker_into_a_classifier(serve, models, tmp_path):
    tm.save_reranker(models / "m")
    refusal = serve().refusal("push", "m", tm.save_classifier(tmp_path / "other"))
    assert "would lose the method 'rerank'" in refusal


def test_a_sources_late_files_go_only_on_its_weights_and_stay_for_its_next_ones(
    serve, first, models, connect, tmp_path
):
    run = tmp_path / "run"
    (models / "m/torchd.yaml").write_text(f"source: {run}")
    saves = [cased(tm.save_embedder(tmp_path / f"save-{n}", n, "cls")) for n in (1, 2)]
    bare = shutil.ignore_patterns("tokenizer*", "*sentence*", "modules.json", "?_*")
    daemon = serve(poll="0")

    def arrive(step, **options):
        shutil.copytree(saves[step - 1], run / f"checkpoint-{step}", dirs_exist_ok=True, **options)
        daemon.ctl("load", "m")

    arrive(1, ignore=bare)
    arrive(1)
    check(connect(daemon), saves[0])
    arrive(2, ignore=shutil.ignore_patterns("tokenizer*"))
    check(connect(daemon), saves[1])
    daemon.ctl("push", "m", first)
    arrive(2)
    check(connect(daemon), first)


def test_a_restart_does_not_put_a_sources_assets_back_over_a_push(
    serve, first, models, connect, tmp_path
):
    (models / "m/torchd.yaml").write_text(f"source: {tmp_path / 'run'}")
    mended = tm.save_embedder(tmp_path / "mended", seed=1)
    cased(shutil.copytree(mended, tmp_path / "run/checkpoint-1"))
    daemon = serve(poll="0")
    version = daemon.ctl("push", "m", mended)["version"]
    daemon.stop()
    daemon = serve(poll="0")
    assert daemon.ctl("load", "m")["version"] == version
    check(connect(daemon), mended)


def test_an_edit_in_the_folder_is_not_put_on_a_sources_checkpoint_with_its_own_tokenizer(
    serve, first, models, connect, tmp_path
):
    (models / "m/torchd.yaml").write_text(f"source: {tmp_path / 'run'}")
    step = tm.save_embedder(tmp_path / "run/checkpoint-1", seed=1)
    daemon = serve(poll="0")
    cased(models / "m")
    daemon.ctl("load", "m")
    check(connect(daemon), step)


def test_a_store_without_assets_serves_as_before_and_takes_them_when_asked(
    serve, first, models, state, connect
):
    serve().stop()
    for file in state.glob("store/m/**/*.json"):
        stored = json.loads(file.read_text())
        if "seen" in stored:
            del stored["seen"]["assets"]
        else:
            stored["assets"] = []
        del stored["sha256"]
        file.write_text(json.dumps(stored))
    daemon = serve()
    assert list(daemon.versions("m")) == [1]
    assert "sentence_embedding" in connect(daemon).predict("m", input_ids=np.array([[101, 102]]))
    assert "no tokenizer" in daemon.refusal("predict", "m", "text=a")
    assert daemon.ctl("load", "m")["version"] == 2
    check(connect(daemon), first)


def test_new_labels_come_with_a_push(serve, models, connect, tmp_path):
    tm.save_classifier(models / "m")
    client = connect(serve())
    client.push("m", tm.save_classifier(tmp_path / "next", labels=("x", "y", "z")))
    labels = [client.predict("m", text="a", top_k=3, version=n)["label"] for n in (1, 2)]
    assert list(map(sorted, labels)) == [["bad", "fair", "good"], ["x", "y", "z"]]


def test_a_damaged_tokenizer_cannot_take_a_method_away(serve, first, models, connect):
    daemon = serve()
    for folder in (first, models / "m"):
        text = (folder / "tokenizer.json").read_bytes()
        (folder / "tokenizer.json").write_bytes(text[: len(text) // 2])
    cause = "would lose the method 'embed', because tokenizer.json: not valid JSON"
    assert cause in daemon.refusal("push", "m", first)
    until(lambda: cause in daemon.info("m").problem)
    assert connect(daemon).predict("m", text="a").version == 1


def test_a_trainers_checkpoint_brings_its_tokenizer_even_a_late_one(
    serve, first, models, connect, tmp_path
):
    (models / "m/torchd.yaml").write_text(f"source: {tmp_path / 'run'}")
    daemon, step = serve(), cased(tm.save_embedder(tmp_path / "step", seed=1))
    client = connect(daemon)
    shutil.copytree(step, tmp_path / "part", ignore=shutil.ignore_patterns("tokenizer*"))
    (tmp_path / "run").mkdir()
    saved = (tmp_path / "part").rename(tmp_path / "run/checkpoint-1")
    until(lambda: daemon.info("m").current_version == 2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(step / name, saved)
    until(lambda: client.predict("m", text="Hello", method="tokenize")["token"][1] == "[UNK]")
    check(client, step)
    shutil.rmtree(saved)
    daemon.wait_for_polls(models)
    check(client, step)


def test_an_adapters_tokenizer_stays_with_that_adapter(serve, models, connect, tmp_path):
    folder = tm.save_classifier(models / "m")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    client, tokenizers = connect(serve()), {}
    for seed, name in enumerate(["own", "plain"]):
        adapter = save_adapter(base, tmp_path / name, seed, target_modules=["query", "value"])
        tokenizers[name] = transformers.AutoTokenizer.from_pretrained(
            folder, do_lower_case=bool(seed)
        )
        if name == "own":
            tokenizers[name].save_pretrained(adapter)
        client.push("m", adapter, labels=[name])
    for name, tokenizer in tokenizers.items():
        inputs = tokenizer(TEXTS[0], return_tensors="pt")
        expected = with_adapter(base, tmp_path / name)(**inputs).logits.softmax(1)
        assert_near(client.predict("m", text=TEXTS[0], version=name)["scores"], expected)


def test_samples_and_gates_take_texts_and_images(serve, first, models, connect, tmp_path):
    np.save(models / "m/expected.npy", tm.sentence_transformer(first).encode(TEXTS))
    (models / "m/texts.json").write_text(json.dumps(TEXTS), "utf-8-sig")
    (models / "m/torchd.yaml").write_text(
        "samples: [{text: a sample}, {text: [one, two]}]\n"
        "gates: [{method: embed, inputs: {text: texts.json}, outputs: {embedding: expected.npy}}]"
    )
    vit = tm.save_vit(models / "vit")
    (vit / "cat.JPG").write_bytes(encoded(photo()))
    label = transformers.pipeline("image-classification", str(vit))(str(vit / "cat.JPG"))[0][
        "label"
    ]
    (vit / "torchd.yaml").write_text(
        f"samples: [{{image: [cat.JPG]}}]\n"
        f"gates: [{{inputs: {{image: cat.JPG}}, outputs: {{label: {label}}}}}]"
    )
    daemon = serve("--allow-module-upload")
    assert "layers in fp32" in connect(daemon).describe("m").optimization
    assert "fails gate 1: output 'embedding' is off" in daemon.refusal("push", "m", cased(first))
    daemon.ctl("push", "copy", vit, "--create")
    edit_json(vit / "config.json", **tm.labelled(*"abcdefg"))
    assert f"expected '{label}'" in daemon.refusal("push", "copy", vit)


def test_a_version_is_checked_on_a_recent_text_with_its_own_tokenizer(
    serve, first, connect, tmp_path
):
    client = connect(serve())
    client.predict("m", text="zebra crossing")
    too_few_rows = tm.save_bert(tmp_path / "small", vocab_size=6000)
    with pytest.raises(torchd.FailedPreconditionError, match="cannot answer a recent request"):
        client.push("m", too_few_rows)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "zebra"]
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(too_few_rows)
    client.push("m", too_few_rows)
    assert client.predict("m", text="zebra", method="tokenize")["ids"].tolist() == [2, 5, 3]


def test_a_shadow_tokenizes_for_itself_and_compares_the_embeddings(serve, first, connect, tmp_path):
    client, second = connect(serve()), cased(shutil.copytree(first, tmp_path / "second"))
    client.push("m", second, stage=True)
    client.shadow("m", 2, 100)
    client.predict("m", text=TEXTS)
    report = until(lambda: (shadow := client.versions("m").shadow).compared and shadow)
    live, other = (tm.sentence_transformer(folder).encode(TEXTS) for folder in (first, second))
    change = np.linalg.norm(other - live) / np.linalg.norm(live)
    assert report.mean_relative_change == pytest.approx(change, rel=1e-3)


def test_a_version_that_fails_on_texts_is_rolled_back(serve, first, models, connect, tmp_path):
    (models / "m/torchd.yaml").write_text("auto_rollback: {min_requests: 5}")
    daemon = serve()
    client = connect(daemon)
    client.push("m", tm.save_bert(tmp_path / "small", vocab_size=5000))

    def is_answered():
        try:
            return client.predict("m", text=["a", "zebra"]).version
        except torchd.InvalidArgumentError:
            return None

    assert until(is_answered) == 1
    assert daemon.events("m")[-1].action == "auto-rollback"
