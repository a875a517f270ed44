"""From strings and JPEG files to answers, over HTTP, with default settings."""

import base64
import itertools
import json
import os
import random
import re
import shutil
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import tokenizers
import torch
import transformers
from torch import nn

from tests.bench import peers
from tests.bench.harness import CORES, run
from tests.bench.http_load import HttpTarget
from tests.bench.serving import SPLITS
from tests.support import hard_texts, real_models, text_models

RERANKER, RESNET = "cross-encoder/ms-marco-MiniLM-L6-v2", "microsoft/resnet-50"
QUERY = "How do I catch an exception in a loop?"
# The inputs in each request, and the requests in flight.
LOADS = {"one to a request": (1, 16), "32 to a request": (32, 4)}


def prose(tokenizer, least, most, count=128):
    """Pieces of Python's reference manual, each of about so many tokens."""
    words, chance = re.findall(r"\S*\w\S*", " ".join(topics.values())), random.Random(0)
    pieces = []
    for _ in range(count):
        start = chance.randrange(len(words) - most)
        text = " ".join(words[start : start + most])
        offsets = tokenizer(text, return_offsets_mapping=True, truncation=True)["offset_mapping"]
        pieces.append(text[: offsets[chance.randint(least, most)][1]])
    return pieces


def texts_for(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return {
        "8 to 32 tokens": prose(tokenizer, 8, 32),
        "150 to 250 tokens": prose(tokenizer, 150, 250),
    }


class Pooled(nn.Module):
    """What is exported for ONNX Runtime: a text's embedding, or a pair's logit."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        output = self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        if "logits" in output:
            return output.logits.sigmoid()
        total = (output.last_hidden_state * attention_mask.unsqueeze(2)).sum(1)
        return nn.functional.normalize(total)


class Logits(Pooled):
    def forward(self, pixel_values):
        return self.model(pixel_values).logits


def serve(bench, name):
    return bench.start(
        shutil.copytree(real_models.published_folder(name), bench.new_folder() / "m")
    )


def start_peer(bench, name, make, *arguments):
    if not bench.with_peers:
        return None
    try:
        peer = bench.enter_context(make(*arguments, CORES, bench.folder))
    except peers.Unavailable as reason:
        print(f"{name} cannot run here: {reason}")
        return None
    print(f"{name} {peer.version}")
    return peer


def start_onnx(bench, module, inputs, padded=()):
    model = peers.Model(None, inputs, {"output": module(**inputs)}, 8, padded)
    return start_peer(bench, "ONNX Runtime", peers.onnx_runtime, module, model, [])


def best_onnx(bench, onnx, sizes):
    settings = {
        f"batches of {rows}, {name}": partial(
            onnx.rate_of_items, rows=rows, loops=loops, threads=threads
        )
        for rows in sizes
        for name, (loops, threads) in SPLITS.items()
    }
    return bench.best_of("ONNX Runtime in-process", settings)


def items_per_second(target, size, in_flight, seconds):
    return target.rate(seconds, in_flight) * size


def compare(bench, title, contenders, peer_names):
    baselines = {
        peer: [name for name in contenders if name.startswith(peer)] for peer in peer_names
    }
    bench.compare(title, contenders, baselines, best=max)


def compare_texts(bench, name, task, route):
    """`route` says how every one of the servers is asked, and how its reply is read."""
    folder = real_models.published_folder(name)
    daemon = serve(bench, name)
    engines = {"Infinity's PyTorch": "torch", "Infinity's ONNX": "optimum"}
    theirs = {
        (title, batch): peer
        for title, engine in engines.items()
        for batch in (8, 32)
        if (peer := start_peer(bench, title, peers.Infinity, folder, task, engine, batch))
    }
    module = Pooled(route.model_class.from_pretrained(name)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    names = "input_ids", "attention_mask", "token_type_ids"

    def inputs_of(item):
        tokens = tokenizer(
            [item], return_tensors="pt", truncation=True, max_length=route.max_length
        )
        return {each: tokens[each] for each in names}

    onnx = start_onnx(bench, module, inputs_of(route.item(QUERY)), names)
    for length, texts in texts_for(name).items():
        items = [route.item(text) for text in texts]
        expected = np.stack([module(**inputs_of(item))[0] for item in items]).squeeze()
        in_process = {}
        if onnx:
            answers = onnx.take_items(items, folder / "tokenizer.json", route.max_length)
            text_models.assert_near(np.squeeze(answers), expected)
            in_process = best_onnx(bench, onnx, (1, 2, 4, 8))
        for load, (size, in_flight) in LOADS.items():
            bodies = [route.body(each) for each in itertools.batched(texts, size, strict=True)]

            def contender(
                address, path, is_checked, bodies=bodies, load=(size, in_flight), expected=expected
            ):
                if is_checked:
                    replies = HttpTarget(address, path, bodies[: 32 // load[0]]).answers()
                    got = [value for reply in replies for value in route.read(reply)]
                    text_models.assert_near(got, expected[:32])
                return partial(items_per_second, HttpTarget(address, path, bodies), *load)

            contenders = {"torchd": contender(daemon.http_address, f"/v1{route.path}", True)}
            for title, engine in engines.items():
                # Its ONNX engine leaves out a pair's token types, and so gives other scores.
                is_right = engine == "torch" or route is Embed
                settings = {
                    f"batches of {batch}": contender(peer.address, route.path, is_right)
                    for (whose, batch), peer in theirs.items()
                    if whose == title
                }
                contenders |= bench.best_of(title, settings) if settings else {}
            title = f"{name}, {length}, {load}: texts per second"
            compare(bench, title, contenders | in_process, [*engines, "ONNX Runtime"])


class Embed:
    path, model_class, max_length = "/embeddings", transformers.AutoModel, 256

    @staticmethod
    def item(text):
        return text

    @staticmethod
    def body(texts):
        return {"model": "m", "input": texts, "encoding_format": "base64"}

    @staticmethod
    def read(reply):
        return [np.frombuffer(base64.b64decode(x["embedding"]), np.float32) for x in reply["data"]]


class Rerank:
    path, model_class, max_length = "/rerank", transformers.AutoModelForSequenceClassification, 512

    @staticmethod
    def item(text):
        return QUERY, text

    @staticmethod
    def body(texts):
        return {"model": "m", "query": QUERY, "documents": texts}

    @staticmethod
    def read(reply):
        return [x["relevance_score"] for x in sorted(reply["results"], key=lambda x: x["index"])]


def embed(bench):
    compare_texts(bench, real_models.MINILM, "feature-extraction", Embed)


def rerank(bench):
    compare_texts(bench, RERANKER, "text-classification", Rerank)


def photos(size):
    """Crops of the sample photographs, as JPEG files."""
    chance = random.Random(0)
    boxes = [(chance.randrange(100), chance.randrange(60), 640, 427) for _ in range(32)]
    crops = (text_models.photo(i % 2).resize(size, box=box) for i, box in enumerate(boxes))
    return [text_models.encoded(crop, quality=90) for crop in crops]


def classify(bench):
    daemon = serve(bench, RESNET)
    module = Logits(transformers.AutoModelForImageClassification.from_pretrained(RESNET)).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET)
    example = {"pixel_values": torch.rand(1, 3, 224, 224)}
    script, image = bench.new_folder() / "model.pt", photos((320, 240))[0]
    real_models.trace(module, example).save(script)
    theirs = {
        batch: peer
        for batch in (1, 8)
        if (peer := start_peer(bench, "TorchServe", peers.TorchServeImages, script, image, batch))
    }
    onnx = start_onnx(bench, module, example)
    for width, height in ((500, 375), (4000, 3000)):
        files = photos((width, height))
        pixels = (processor(text_models.opened(file), return_tensors="pt") for file in files[:4])
        expected = torch.cat([module(**each) for each in pixels]).softmax(1).topk(5)
        replies = HttpTarget(daemon.http_address, "/predictions/m", files[:4]).answers()
        text_models.assert_near([list(reply.values()) for reply in replies], expected.values, 1e-3)

        def singly(address, files=files):
            return partial(items_per_second, HttpTarget(address, "/predictions/m", files), 1, 16)

        contenders = {"torchd, one to a request": singly(daemon.http_address)}
        together = [{"inputs": [base64.b64encode(file).decode() for file in files]}]
        target = HttpTarget(daemon.http_address, "/models/m", together)
        contenders["torchd, 32 to a request"] = partial(items_per_second, target, 32, 2)
        for peer in theirs.values():
            # Its handler resizes with another filter, so only the best class must be the same.
            replies = HttpTarget(peer.address, "/predictions/m", files[:4]).answers()
            assert [int(next(iter(x))) for x in replies] == expected.indices[:, 0].tolist()
        if theirs:
            settings = {f"batches of {n}": singly(peer.address) for n, peer in theirs.items()}
            contenders |= bench.best_of("TorchServe", settings)
        if onnx:
            scores = torch.tensor(onnx.take_items(files)[:4]).softmax(1).topk(5).values
            text_models.assert_near(scores, expected.values, 1e-2)
            contenders |= best_onnx(bench, onnx, (1, 4))
        title = f"{RESNET}, JPEG files of {width} by {height}: images per second"
        compare(bench, title, contenders, ["TorchServe", "ONNX Runtime"])


TOKENIZERS = {
    "WordPiece": real_models.MINILM,
    "Unigram": "FacebookAI/xlm-roberta-base",
    "BPE": "FacebookAI/roberta-base",
}


def tokenize(bench):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for family, name in TOKENIZERS.items():
        file = text_models.tokenizer_files(name) / "tokenizer.json"
        theirs = tokenizers.Tokenizer.from_file(str(file))
        theirs.no_padding()
        theirs.no_truncation()
        corpora = texts_for(name) | {"many scripts": hard_texts.hard_texts(2000, seed=1)}
        for kind, texts in corpora.items():
            corpus = bench.new_folder() / "texts.json"
            corpus.write_text(json.dumps(texts))
            tokens = sum(map(len, theirs.encode_batch_fast(texts)))

            def ours(seconds, file=file, corpus=corpus, tokens=tokens):
                counted, passes_per_second = run("bench_tokenize", file, corpus, seconds)
                assert counted == tokens
                return tokens * passes_per_second / 1e3

            def python(seconds, theirs=theirs, texts=texts, tokens=tokens):
                start, passes = time.perf_counter(), 0
                while (taken := time.perf_counter() - start) < seconds:
                    theirs.encode_batch_fast(texts)
                    passes += 1
                return tokens * passes / taken / 1e3

            title = f"{family}, {kind}: thousands of tokens per second on one thread"
            compare(bench, title, {"torchd": ours, "tokenizers": python}, ["tokenizers"])
