"""Ids and offsets are those of Python's `tokenizers`, and of transformers for a whole folder."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer, UnigramTrainer

import torchd
from tests.support.hard_texts import hard_texts
from tests.support.real_models import MINILM, SENTIMENT
from tests.support.text_models import edit_json, tokenizer_files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
XLM = "FacebookAI/xlm-roberta-base"
ROBERTA = "FacebookAI/roberta-base"


class TakesIds(torch.nn.Module):
    def forward(self, input_ids):
        return input_ids + 1


@pytest.fixture
def folder(models, m):
    (models / m).mkdir()
    torch.jit.script(TakesIds()).save(models / m / "model.pt")
    return models / m


def copy_tokenizer(name, folder):
    for file in tokenizer_files(name).iterdir():
        if file.is_file() and file.suffix in (".json", ".txt"):
            shutil.copyfile(file, folder / file.name)
    for name in ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
        (folder / name).unlink(missing_ok=True)


def as_file_has_it(file):
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def as_transformers_has_it(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check(ask, reference, texts, pairs=None, offsets=True, **options):
    outputs = ["ids", "type_ids", "start", "end", "tokens"]
    for first in range(0, len(texts), 2000):
        some = {"text": texts[first : first + 2000]}
        some |= {"text_pair": pairs[first : first + 2000]} if pairs else {}
        reply = ask("tokenize", **some, outputs=outputs, **options)
        inputs = list(zip(*some.values(), strict=True)) if pairs else some["text"]
        ends = np.cumsum(reply["tokens"]).tolist()
        ids, types, starts, stops = (reply[name].tolist() for name in outputs[:4])
        expected = reference.encode_batch(inputs)
        for text, wanted, start, end in zip(inputs, expected, [0, *ends], ends, strict=False):
            assert ids[start:end] == wanted.ids, ascii(text)
            assert types[start:end] == wanted.type_ids, ascii(text)
            spans = list(zip(starts[start:end], stops[start:end], strict=True))
            assert not offsets or spans == wanted.offsets, ascii(text)


def texts_for(reference, count, seed=0):
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    return hard_texts(count, added, seed)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "google-bert/bert-base-multilingual-cased",
        "sentence-transformers/all-mpnet-base-v2",
        XLM,
        "google-t5/t5-small",
        ROBERTA,
        "distilbert/distilgpt2",
        "answerdotai/ModernBERT-base",
        SMOL,
    ],
)
def test_a_real_file_gives_the_ids_and_offsets_of_tokenizers(folder, ask, name):
    shutil.copyfile(tokenizer_files(name) / "tokenizer.json", folder / "tokenizer.json")
    reference = as_file_has_it(folder / "tokenizer.json")
    # These two drop the bytes that they lack. `tokenizers` then shifts the rest of the word.
    offsets = name not in (SMOL, "answerdotai/ModernBERT-base")
    check(ask, reference, texts_for(reference, 100_000), offsets=offsets)
    check(ask, reference, texts_for(reference, 500, 1), texts_for(reference, 500, 2), offsets)


@pytest.mark.parametrize("strip_accents", [True, False])
def test_every_code_point_is_treated_as_bert_treats_it(folder, ask, strip_accents):
    reference = as_file_has_it(tokenizer_files(MINILM) / "tokenizer.json")
    reference.normalizer = normalizers.BertNormalizer(strip_accents=strip_accents)
    reference.save(str(folder / "tokenizer.json"))
    codes = [*range(0xD800), *range(0xE000, 0x32400), *range(0xE0000, 0xE0200)]
    texts = [
        " ".join(f"a{chr(code)}b" for code in codes[i : i + 50]) for i in range(0, len(codes), 50)
    ]
    check(ask, reference, texts)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dslim/bert-base-NER", {}),  # it has only vocab.txt
        (SENTIMENT, {}),
        (MINILM, {"do_lower_case": False, "tokenize_chinese_chars": False}),
        (MINILM, {"strip_accents": False, "additional_special_tokens": ["[NEW]"]}),
        (MINILM, {"split_special_tokens": True}),
        ("sentence-transformers/all-mpnet-base-v2", {}),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", {}),
        (XLM, {"add_prefix_space": False}),
        (XLM, {"tokenizer_class": "CamembertTokenizerFast", "additional_special_tokens": []}),
        ("google-t5/t5-small", {}),
        (ROBERTA, {"add_prefix_space": True}),
        (ROBERTA, {"tokenizer_class": "CLIPTokenizer", "bos_token": "<s>", "eos_token": "</s>"}),
        (ROBERTA, {"tokenizer_class": "Qwen2Tokenizer"}),
        (SMOL, {}),  # transformers drops the file's rule for digits
    ],
)
def test_a_folder_gives_the_ids_of_transformers(folder, ask, name, changes):
    copy_tokenizer(name, folder)
    edit_json(folder / "tokenizer_config.json", **changes)
    if "CLIP" in changes.get("tokenizer_class", ""):
        edit_json(folder / "tokenizer_config.json", unk_token="<unk>", pad_token="<pad>")
    reference = as_transformers_has_it(folder)
    texts = texts_for(reference, 3000)
    check(ask, reference, texts, offsets=name != SMOL)
    check(ask, reference, texts[:200], texts[200:400], offsets=name != SMOL)


def trained(kind, **settings):
    tokenizer = Tokenizer(models.BPE() if kind == "bpe" else models.Unigram())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    common = {"vocab_size": 900, "special_tokens": ["<unk>"], "show_progress": False}
    affixes = {k: v for k, v in settings.items() if k.endswith("fix")}
    trainer = (
        BpeTrainer(limit_alphabet=300, **common, **affixes)
        if kind == "bpe"
        else UnigramTrainer(unk_token="<unk>", **common)
    )
    words = [text for text in hard_texts(1500, seed=9) if max(text, default=" ") < "\u0200"]
    tokenizer.train_from_iterator(words, trainer)
    file = json.loads(tokenizer.to_str())
    file["model"] |= settings | ({"unk_token": "<unk>"} if kind == "bpe" else {})
    for byte in range(256) if settings.get("byte_fallback") else ():
        if kind == "bpe":
            file["model"]["vocab"][f"<0x{byte:02X}>"] = len(file["model"]["vocab"])
        else:
            file["model"]["vocab"].append([f"<0x{byte:02X}>", 0.0])
    return Tokenizer.from_str(json.dumps(file))


N, P = normalizers, pre_tokenizers
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
STAGES = [
    (N.NFC(), P.Whitespace()),
    (N.NFKC(), P.Digits(individual_digits=True)),
    (N.Sequence([N.NFKD(), N.StripAccents(), N.Lowercase()]), P.Digits()),
    (N.Sequence([N.NFD(), N.Strip()]), P.Metaspace(prepend_scheme="first", split=False)),
    (N.Sequence([N.Prepend("▁"), N.Replace(" ", "▁")]), None),
    (N.Replace(Regex(r" {2,}|\p{Lu}"), "<>"), P.Metaspace(prepend_scheme="never")),
    *((None, P.Punctuation(behavior)) for behavior in BEHAVIORS),
    *((None, P.Split(Regex(r"\s|e+"), behavior, invert=True)) for behavior in BEHAVIORS),
    (None, P.Split("e", "merged_with_next")),
]
MODELS = [
    ("bpe", {"byte_fallback": True, "fuse_unk": True}),
    ("bpe", {"continuing_subword_prefix": "##", "fuse_unk": True}),
    ("bpe", {"end_of_word_suffix": "</w>", "ignore_merges": True}),
    ("unigram", {"byte_fallback": True}),
    ("unigram", {}),
]


@pytest.mark.parametrize("case", range(len(STAGES)))
def test_each_component_that_no_real_file_here_has(folder, ask, case):
    kind, settings = MODELS[case % len(MODELS)]
    reference = trained(kind, **settings)
    reference.normalizer, reference.pre_tokenizer = STAGES[case]
    reference.add_tokens(
        [
            AddedToken("the", single_word=True),
            AddedToken("Hello", lstrip=True, normalized=False),
            AddedToken("WORLD", rstrip=True),
            AddedToken("<a>", lstrip=True, rstrip=True, special=True),
            AddedToken("<a>b"),
        ]
    )
    reference.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=False),
            processors.TemplateProcessing(
                "<a> $A:1", "$B:2 <a>:3 $A", [("<a>", reference.token_to_id("<a>"))]
            ),
        ]
    )
    reference.save(str(folder / "tokenizer.json"))
    texts = texts_for(reference, 3000, case)
    # With an affix, `tokenizers` gives an unknown character the wrong length.
    offsets = not any(key.endswith("fix") for key in settings)
    check(ask, reference, texts, offsets=offsets)
    check(ask, reference, texts[:100], texts[100:200], offsets)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [11, 12])
def test_long_texts_and_pairs_are_cut_as_tokenizers_cuts_them(folder, ask, side, limit):
    copy_tokenizer(MINILM, folder)
    edit_json(folder / "tokenizer_config.json", model_max_length=limit, truncation_side=side)
    reference = as_transformers_has_it(folder)
    reference.enable_truncation(limit, direction=side)
    texts = [" ".join("abcdefghijklmnopqrstuvwxyz"[:count]) for count in range(16)]
    check(ask, reference, texts, truncate=True)
    check(ask, reference, [a for a in texts for _ in texts], texts * len(texts), truncate=True)


@pytest.mark.parametrize("name", [MINILM, XLM, ROBERTA])
def test_a_mebibyte_of_one_word_or_of_marks_or_spaces_is_tokenized(folder, ask, name):
    """Quadratic time would take hours here."""
    copy_tokenizer(name, folder)
    reference = as_transformers_has_it(folder)
    for unit in ("a", " ", "\u0323\u0301", "🇩"):
        text = unit * (2**20 // len(unit.encode()))
        got = ask("tokenize", text=text[:-2], outputs="ids")["ids"]
        assert got.tolist() == reference.encode(text[:-2]).ids


def test_vocab_txt_may_have_windows_line_ends_and_a_byte_order_mark(folder, ask):
    lines = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "##s"]
    (folder / "vocab.txt").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    reply = ask("tokenize", text="Hellos [PAD] x")
    assert reply["ids"].tolist() == [2, 5, 6, 0, 1, 3]
    assert reply["token"] == ["[CLS]", "hello", "##s", "[PAD]", "[UNK]", "[SEP]"]
    assert reply["special"].tolist() == [True, False, False, False, False, True]


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Nmt"}}, "no normalizer 'Nmt'"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "FixedLength"}}, "'FixedLength'"),
        ("tokenizer.json", {"post_processor": {"type": "Mine"}}, "no post_processor 'Mine'"),
        ("tokenizer.json", {"model": {"type": "WordLevel", "vocab": {}}}, "no model 'WordLevel'"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["a.B"]}}, "Python code"),
    ],
)
def test_an_unknown_component_is_named_and_tensors_are_still_served(
    folder, ask, file, changes, cause
):
    shutil.copyfile(tokenizer_files(MINILM) / "tokenizer.json", folder / "tokenizer.json")
    edit_json(folder / file, **changes)
    with pytest.raises(torchd.InvalidArgumentError, match=f"no method 'tokenize'.*{cause}"):
        ask("tokenize", text="a")
    assert ask(input_ids=np.array([[1]]))["output"] == 2
