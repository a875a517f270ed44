"""Each task answers as sentence-transformers or a transformers pipeline does."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import torchd
from tests.support import text_models as tm
from tests.support.architectures import SIZES, VISION, tiny, tiny_timm
from tests.support.exporting import compile_package
from tests.support.real_models import MINILM, RESNET, SENTIMENT, library, published_folder
from tests.support.sentence_models import save_sentence_model
from tests.support.text_models import TEXTS, assert_near, edit_json, encoded, opened, photo
from torchd._export.command import main as torchd_export

PROMPTS = {"query": "search for this: ", "document": "a passage, "}
NAMES = "My name is Wolfgang Müllerstein 🙂, and I left Saint-Étienne for New York City."


def large(*values):
    return pytest.param(*values, marks=pytest.mark.gigabytes)


@pytest.fixture
def folder(models, m):
    return models / m


def copy_published(name, folder):
    return shutil.copytree(published_folder(name), folder)


def images():
    return [encoded(photo(0)), encoded(photo(1), "PNG"), encoded(photo(1, (150, 333)), "WEBP")]


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        large("sentence-transformers/all-mpnet-base-v2"),
        large("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
        large("intfloat/e5-small-v2"),
    ],
)
def test_a_published_embedding_model(folder, ask, name):
    model = tm.sentence_transformer(copy_published(name, folder))
    texts = [*TEXTS, TEXTS[-1] * 2]
    reply = ask("embed", text=texts)
    assert_near(reply["embedding"], model.encode(texts))
    assert reply["tokens"][-1] == model.max_seq_length
    assert reply["truncated"].tolist()[::5] == [False, True]


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", "weightedmean"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_and_pooling(folder, ask, pooling, include_prompt):
    settings = {"prompts": PROMPTS, "default_prompt_name": "document"}
    tm.save_embedder(folder, 0, pooling, False, include_prompt, **settings)
    model = tm.sentence_transformer(folder)
    assert_near(ask(text=TEXTS)["embedding"], model.encode(TEXTS))
    assert_near(ask(text=TEXTS, prompt_name="query")["embedding"], model.encode_query(TEXTS))
    assert_near(ask(text=TEXTS, prompt_name="")["embedding"], model.encode(TEXTS, prompt=""))


def test_dimensions_are_cut_first_and_normalised_afterwards(folder, ask):
    model = tm.sentence_transformer(tm.save_embedder(folder, truncate_dim=20))
    assert_near(ask(text=TEXTS)["embedding"], model.encode(TEXTS))
    cut = model.encode(TEXTS, truncate_dim=8)
    assert_near(ask(text=TEXTS, dimensions=8, normalize=False)["embedding"], cut)
    unit = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    assert_near(ask(text=TEXTS, dimensions=8)["embedding"], unit)
    with pytest.raises(torchd.InvalidArgumentError, match="is 21, and the model has 20"):
        ask(text="a", dimensions=21)


def test_dense_steps_and_an_encoder_in_a_subfolder(folder, ask):
    save_sentence_model(folder)
    (folder / "0_Transformer").mkdir()
    for name in ["config.json", "model.safetensors", "sentence_bert_config.json", "tokenizer*"]:
        for file in folder.glob(name):
            file.rename(folder / "0_Transformer" / file.name)
    steps = json.loads((folder / "modules.json").read_text())
    steps[0]["path"] = "0_Transformer"
    (folder / "modules.json").write_text(json.dumps(steps))
    assert_near(ask(text=TEXTS)["embedding"], tm.sentence_transformer(folder).encode(TEXTS))


def test_a_bare_encoder_is_pooled_as_sentence_transformers_would(folder, ask):
    tm.save_bert(folder)
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    assert_near(ask(text=TEXTS)["embedding"], tm.sentence_transformer(folder).encode(TEXTS))


def test_the_encoders_own_lower_casing_is_applied(folder, ask):
    tm.save_embedder(folder)
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=20)
    assert_near(ask(text=TEXTS)["embedding"], tm.sentence_transformer(folder).encode(TEXTS))


class Unnamed(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask)[0]


@pytest.mark.parametrize("kind", ["program", "torchscript", "fixed length", "aotinductor"])
def test_every_kind_of_module_embeds(folder, ask, tmp_path, kind):
    saved = tm.save_embedder(tmp_path / "saved", include_prompt=False, prompts=PROMPTS)
    model = tm.sentence_transformer(saved)
    example = torch.ones(2, 32, dtype=torch.int64), torch.ones(2, 32, dtype=torch.int64)
    example[1][1, 9:] = 0
    encoder = Unnamed(transformers.AutoModel.from_pretrained(saved, attn_implementation="eager"))
    if kind == "program":
        assert torchd_export([str(saved), str(folder)]) == 0
    else:
        shutil.copytree(saved, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    if kind == "aotinductor":
        inputs = dict(zip(["input_ids", "attention_mask"], (x[:1] for x in example), strict=True))
        (folder / "model.pt2").write_bytes(compile_package(encoder, keywords=inputs))
    elif kind != "program":
        torch.jit.trace(encoder.eval(), example).save(folder / "model.pt")
    if kind == "fixed length":
        (folder / "torchd.yaml").write_text("inputs: {input_ids: {shape: [-1, 32]}}")
    assert_near(ask(text=TEXTS, prompt_name="query")["embedding"], model.encode_query(TEXTS))


class Pools(Unnamed):
    def forward(self, input_ids, attention_mask):
        mask = attention_mask.unsqueeze(2)
        return (super().forward(input_ids, attention_mask) * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize("width", [None, 20])
def test_a_module_that_only_pools_gets_the_folders_last_steps(folder, ask, tmp_path, width):
    saved = tm.save_embedder(tmp_path / "saved", truncate_dim=width)
    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    encoder = Pools(transformers.AutoModel.from_pretrained(saved, attn_implementation="eager"))
    example = torch.ones(2, 32, dtype=torch.int64), torch.ones(2, 32, dtype=torch.int64).tril(9)
    torch.jit.trace(encoder.eval(), example).save(folder / "model.pt")
    assert_near(ask(text=TEXTS)["embedding"], tm.sentence_transformer(saved).encode(TEXTS))


@pytest.mark.parametrize("saved", ["published", "by transformers", "with its own activation"])
def test_rerank(folder, ask, tmp_path, saved):
    if saved == "published":
        copy_published("cross-encoder/ms-marco-MiniLM-L6-v2", folder)
    elif saved == "by transformers":
        tm.save_reranker(folder)
    else:
        settings = {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 25}
        source = tm.save_reranker(tmp_path / "source")
        tm.cross_encoder(source, activation_fn=torch.nn.Identity(), **settings).save(str(folder))
    model, texts = tm.cross_encoder(folder), [*TEXTS, TEXTS[-1] * 2]
    for query in ("Was the film any good?", TEXTS[-1]):
        reply = ask(query=query, text=texts)
        assert_near(reply["score"], model.predict([(query, text) for text in texts]))
        assert reply["truncated"][-1]


def check_classes(reply, expected):
    assert reply["label"] == [each["label"] for row in expected for each in row]
    assert_near(reply["score"], [[each["score"] for each in row] for row in expected])


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression", "published"])
def test_classify_texts_and_pairs(folder, ask, problem):
    if problem == "published":
        copy_published(SENTIMENT, folder)
    else:
        tm.save_classifier(folder, problem_type=problem)
    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None)
    texts = [*TEXTS, TEXTS[-1] * 2]
    expected = pipeline(texts, truncation=True)
    check_classes(ask("classify", text=texts, top_k=9), expected)
    assert ask(text=texts)["label"] == [row[0]["label"] for row in expected]
    pairs = [{"text": text, "text_pair": TEXTS[0]} for text in TEXTS]
    reply = ask(text=TEXTS, text_pair=[TEXTS[0]] * len(TEXTS), top_k=9)
    check_classes(reply, pipeline(pairs, truncation=True))


@pytest.mark.parametrize("model", ["bert", "roberta", large("dslim/bert-base-NER")])
def test_tag(folder, ask, model):
    if model == "bert":
        tm.save_tagger(folder)
    elif model == "roberta":
        settings = {**SIZES, "vocab_size": 50265, **tm.labelled(*tm.TAGS)}
        tiny("RobertaForTokenClassification", **settings).save_pretrained(folder)
        files = tm.tokenizer_files("FacebookAI/roberta-base")
        transformers.AutoTokenizer.from_pretrained(files, model_max_length=48).save_pretrained(
            folder
        )
    else:
        copy_published(model, folder)
    pipeline = transformers.pipeline("token-classification", str(folder))
    texts = [NAMES, *TEXTS, NAMES * 40]
    for strategy in ("none", "simple", "first", "max", "average"):
        rows = pipeline(texts, aggregation_strategy=strategy)
        expected = [(row, span) for row, spans in enumerate(rows) for span in spans]
        reply = ask("tag", text=texts, aggregation=strategy)
        got = zip(*(reply[name] for name in ("row", "start", "end", "label", "word")), strict=True)
        assert list(got) == [
            (
                row,
                x["start"],
                x["end"],
                x.get("entity") or x["entity_group"],
                texts[row][x["start"] : x["end"]],
            )
            for row, x in expected
        ]
        assert_near(reply["score"], [span["score"] for _, span in expected])


@pytest.mark.parametrize(
    "name", [None, "microsoft/resnet-50", large("google/vit-base-patch16-224")]
)
def test_classify_images(folder, ask, name):
    copy_published(name, folder) if name else tm.save_vit(folder)
    pipeline = transformers.pipeline("image-classification", str(folder))
    check_classes(ask(image=images(), top_k=5), pipeline([opened(file) for file in images()]))


def test_a_timm_model_classifies_with_torchserves_file_of_names(folder, ask):
    copy_published(RESNET, folder)
    names = {str(number): [f"n{number}", f"thing {number}"] for number in range(1000)}
    edit_json(folder / "index_to_name.json", **names)
    timm = library("timm")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(opened(file)) for file in images()])).softmax(1)
    reply = ask(image=images())
    assert_near(reply["scores"], expected, 5e-3)  # timm resizes with Pillow, which rounds otherwise
    assert reply["label"] == [f"thing {number}" for number in expected.argmax(1).tolist()]


def test_an_image_encoder_embeds_as_the_pipeline_pools(folder, ask):
    tm.save_vit(folder, "Model")
    pipeline = transformers.pipeline("image-feature-extraction", str(folder), pool=True)
    assert_near(ask(image=images())["embedding"], [pipeline(opened(x))[0] for x in images()])


def test_labels_that_do_not_match_the_module_are_named(folder, ask):
    folder.mkdir()
    torch.jit.trace(tiny_timm("resnet10t"), torch.rand(1, 3, 32, 32)).save(folder / "model.pt")
    edit_json(folder / "preprocessor_config.json", size=32)
    edit_json(folder / "index_to_name.json", **{"0": "cat", "1": "dog"})
    with pytest.raises(torchd.InvalidArgumentError, match="names 2 classes, and the module has 5"):
        ask("classify", image=images())


@pytest.mark.parametrize("exported", [False, True])
def test_clip_embeds_texts_and_images_in_one_space(folder, ask, tmp_path, exported):
    letters = [chr(code) for code in range(33, 127)]
    words = [*letters, *(f"{x}</w>" for x in letters), "th", "the</w>"]
    vocab = {x: i for i, x in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(
        vocab, [("t", "h"), ("th", "e</w>")], model_max_length=77
    )
    ends = {"bos_token_id": len(words), "eos_token_id": len(words) + 1}
    text = {**SIZES, "vocab_size": len(vocab), **ends}
    model = tiny("CLIPModel", text_config=text, vision_config=VISION, projection_dim=16)
    pictures = transformers.CLIPImageProcessor(size=32, crop_size=32)
    processor = transformers.CLIPProcessor(pictures, tokenizer)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "clip" if exported else folder)
    if exported:
        assert torchd_export([str(tmp_path / "clip"), str(folder)]) == 0
    given = {"text": TEXTS, "images": [opened(file) for file in images()]}
    expected = model(**processor(**given, padding=True, truncation=True, return_tensors="pt"))
    assert_near(ask(text=TEXTS)["embedding"], expected.text_embeds)
    assert_near(ask(image=images())["embedding"], expected.image_embeds)


class Compares(torch.nn.Module):
    def forward(self, input_ids, pixel_values):
        text, image = input_ids[:, :2].float(), pixel_values.flatten(1)[:, :2]
        return text @ image.t(), text, image


def test_a_module_of_texts_and_images_must_name_its_outputs(folder, ask):
    (tm.save_embedder(folder) / "model.safetensors").unlink()
    torch.jit.script(Compares()).save(folder / "model.pt")
    edit_json(folder / "preprocessor_config.json", size=8, image_processor_type="ViTImageProcessor")
    with pytest.raises(torchd.InvalidArgumentError, match="'output.0'.*`rename` in the config"):
        ask("embed", text="a")


@pytest.mark.parametrize(
    ("inputs", "side"),
    [([], "right"), (["attention_mask"], "right"), ([], "left")],
)
def test_siglip_pads_its_texts_as_it_was_trained(folder, ask, tmp_path, inputs, side):
    text = {**SIZES, "vocab_size": 30522, "max_position_embeddings": 16}
    model = tiny("SiglipModel", text_config=text, vision_config=VISION)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tm.tokenizer_files(MINILM),
        model_max_length=16,
        model_input_names=["input_ids", *inputs],
        padding_side=side,
    )
    pictures = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (model, transformers.SiglipProcessor(pictures, tokenizer)):
        part.save_pretrained(tmp_path / "siglip")
    assert torchd_export([str(tmp_path / "siglip"), str(folder)]) == 0
    if side == "left":
        with pytest.raises(torchd.InvalidArgumentError, match="SigLIP's texts on the left"):
            ask("embed", text=TEXTS)
        return
    ids = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    expected = model(**ids, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds
    assert_near(ask(text=TEXTS)["embedding"], expected)


def test_siglips_text_tower_alone_gives_its_pooled_output(folder, ask, tmp_path):
    model = tiny("SiglipTextModel", **SIZES, vocab_size=30522, max_position_embeddings=16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tm.tokenizer_files(MINILM), model_max_length=16, model_input_names=["input_ids"]
    )
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tower")
    assert torchd_export([str(tmp_path / "tower"), str(folder)]) == 0
    ids = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    assert_near(ask(text=TEXTS)["embedding"], model(**ids).pooler_output)
