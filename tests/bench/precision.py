"""Speed and accuracy in BF16 and int8, on real texts and photographs, beside the peers'."""

import contextlib
import pydoc_data.topics
import random
import statistics
import subprocess
import time
from functools import partial

import torch
import transformers
from PIL import Image
from torch import nn

from tests.bench import runtimes, zoo
from tests.bench.harness import CORES, figure, print_table
from tests.bench.peers import Unavailable
from tests.support import real_models

FITTED = 64  # requests that each contender may fit itself to; it is judged on the rest
PRECISIONS = "fp32", "bf16", "int8"
# Debian's package of Tux Paint's stamps has some hundreds of photographs of objects.
STAMPS = "tuxpaint-stamps-default"
SUBJECTS = "animals", "clothes", "food", "hobbies", "household", "plants", "sports", "vehicles"


class MeanPooled(zoo.Masked):
    def forward(self, x, mask):
        return super().forward(x, mask).mean(1)


class FirstToken(zoo.FirstOutput):
    def forward(self, x):
        return super().forward(x)[:, 0]


def on_manual(name, length):
    """Pieces of Python's reference manual."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    starts = random.Random(0).sample(range(len(text) - 20 * length), 2 * FITTED)
    pieces = [text[start : start + 20 * length] for start in starts]
    rows = tokenizer(pieces, truncation=True, max_length=length, return_tensors="pt")["input_ids"]
    requests = [{"x": row[None].clone(), "mask": torch.ones_like(row[None])} for row in rows]
    return zoo.traced(MeanPooled(zoo.published(name)), requests)


def photographs(folder):
    try:
        subprocess.run(["apt-get", "download", "-qq", STAMPS], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"Debian's {STAMPS} could not be fetched: {error}") from error
    stamps = folder / "usr/share/tuxpaint/stamps"
    files = sorted(file for each in SUBJECTS for file in (stamps / each).rglob("*.png"))
    files = [file for file in files if "cartoon" not in str(file)]
    random.Random(0).shuffle(files)
    transforms = real_models.library("torchvision.transforms.functional")
    for file in files:
        stamp = Image.open(file).convert("RGBA")
        page = Image.new("RGB", (max(stamp.size) * 9 // 8,) * 2, "white")
        page.paste(stamp, [(page.width - side) // 2 for side in stamp.size], stamp)
        pixels = transforms.to_tensor(page.resize((224, 224)))
        yield {
            "x": transforms.normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[None]
        }


def models_for(bench):
    def on_photographs(make):
        return lambda: zoo.traced(make(), list(photographs(bench.new_folder())))

    def timm(name):
        create = real_models.library("timm").create_model
        return on_photographs(partial(create, f"hf_hub:{name}", pretrained=True))

    return {
        "MiniLM, 16 tokens": partial(on_manual, real_models.MINILM, 16),
        "DistilBERT, 128 tokens": partial(on_manual, real_models.SENTIMENT, 128),
        "MiniLM, 512 tokens": partial(on_manual, real_models.MINILM, 512),
        "DINOv2-small": on_photographs(lambda: FirstToken(zoo.published("facebook/dinov2-small"))),
        "ResNet-18": timm(real_models.RESNET),
        "ResNet-50": timm("timm/resnet50.a1_in1k"),
    }


def compare(bench, title, work):
    def joined(answers):
        return torch.cat([answer["output"] for answer in answers][FITTED:]).double()

    def rate(target, seconds):
        return target.load(seconds, in_flight=4).rate

    def peer_rate(runtime, seconds):
        return runtime.measure(seconds, len(CORES), 1).rate

    expected = joined({"output": work.module(**request)} for request in work.requests)
    settings = {f"torchd, {each}": f"precision: {each}" for each in PRECISIONS}
    if "ResNet" in title:  # the default for a model that names its classes
        settings["torchd, int8, 99%"] = "precision: int8\naccuracy: {min_top_classes: 99%}"
    contenders, answers = {}, {}
    with contextlib.ExitStack() as stack:
        for name, config in settings.items():
            start = time.perf_counter()
            daemon = runtimes.serve(bench, work, config, samples=FITTED)
            stack.callback(daemon.stop)
            start = time.perf_counter() - start
            if problem := daemon.info("m").problem:
                print(f"{title}: {name} is refused: {problem}")
                continue
            print(f"{title}, ready in {start:.0f} s: {daemon.ctl('describe', 'm')['optimization']}")
            answers[name] = [daemon.predict("m", **request) for request in work.requests]
            contenders[name] = partial(rate, bench.target_of(daemon, work.requests[:8]))
        for precision in PRECISIONS:
            names = ["OpenVINO"] + ["ONNX Runtime"] * (precision != "bf16")
            for peer, runtime in runtimes.start_runtimes(
                bench, stack, work, precision, names
            ).items():
                answers[f"{peer}, {precision}"] = runtime.answers
                contenders[f"{peer}, {precision}"] = partial(peer_rate, runtime)
        results = bench.take_turns(contenders)

    def row(name, rates):
        got = joined(answers[name])
        ratios = (a / b for a, b in zip(rates, results["torchd, fp32"], strict=True))
        cosine = nn.functional.cosine_similarity(got, expected).min()
        kept = (got.argmax(1) == expected.argmax(1)).double().mean()
        speed = figure(statistics.median(rates)), f"{statistics.median(ratios):.2f}"
        return name, *speed, f"{cosine:.5f}", f"{kept:.1%}" if "ResNet" in title else ""

    heading = f"{title}, {len(expected)} inputs", "Requests per second", "÷ our fp32"
    print_table((*heading, "Worst cosine", "Top class kept"), map(row, results, results.values()))


def precision(bench):
    for title, make in bench.chosen(models_for(bench)):
        try:
            compare(bench, title, make())
        except Unavailable as reason:
            print(f"{title} is not measured: {reason}")
