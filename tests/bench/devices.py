"""Batched throughput on the device that --device names, beside PyTorch in this process.

The models have random weights, so nothing is downloaded. Both sides compute in F32 without TF32,
and take their inputs from the host's memory and leave their outputs there.
"""

import copy
import time
from functools import partial

import torch
import transformers

from tests.bench import serving
from tests.bench.harness import CORES
from tests.bench.workloads import Workload
from tests.support import real_models
from tests.support.devices import moved, save_classifier, wrapped

FORMS = {"built-in": "eager", "program": "program", "TorchScript": "torchscript"}


def bert(**sizes):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    mask = torch.ones(1, 128, dtype=torch.int64)
    return model, lambda: {"input_ids": torch.randint(30_000, (1, 128)), "attention_mask": mask}


def image_model(cls):
    model = cls(cls.config_class(num_labels=1000))
    return model, lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}


MODELS = {
    "MiniLM": partial(bert, hidden_size=384, intermediate_size=1536, num_hidden_layers=6),
    "BERT-base": bert,
    "ViT-base": partial(image_model, transformers.ViTForImageClassification),
    "ResNet-50": partial(image_model, transformers.ResNetForImageClassification),
}


def loop(module, batch, device, seconds):
    """Rows per second."""
    rows, start = 0, time.perf_counter()
    with torch.inference_mode():
        while (taken := time.perf_counter() - start) < seconds:
            rows += len(module(**moved(batch, device))["logits"].cpu())
    return rows / taken


def in_process(module, batch, device):
    eager = copy.deepcopy(module).to(device)
    forms = {"eager": eager, "TorchScript": real_models.trace(eager, moved(batch, device))}
    return {f"PyTorch, {name}": partial(loop, form, batch, device) for name, form in forms.items()}


def compare_on_device(bench, title, model, make_request):
    rows = 8 if bench.device == "cpu" else 64
    work = Workload(wrapped(model), None, [make_request() for _ in range(rows)])
    batch = {name: torch.cat([each[name] for each in work.requests]) for name in work.requests[0]}
    # One worker joins and copies a batch while the other's batch runs. More would only shrink them.
    config = f"batching: {{max_size: {rows}}}\nmax_workers: 2"
    daemons = {}
    for name, kind in FORMS.items():
        folder = save_classifier(kind, bench.new_folder() / "m", model, batch, bench.device, config)
        daemons[f"torchd, {name}"] = daemon = bench.start(folder)
        assert work.error_of(work.ask(daemon)) < 1e-4
    targets = {name: bench.target_of(daemon, work.requests) for name, daemon in daemons.items()}
    theirs = in_process(work.module, batch, bench.device)
    bench.compare(
        f"{title} on {bench.device}, in batches of {rows}: rows per second",
        serving.rates(targets, in_flight=4 * rows) | theirs,
        {"PyTorch": list(theirs)},
        best=max,
    )
    print()
    for name, daemon in daemons.items():
        requests, runs = (daemon.metric(f"torchd_batch_size_{part}") for part in ("sum", "count"))
        print(f"{name}: {requests / runs:.1f} rows in the average batch")
        daemon.stop()


def device(bench):
    is_gpu = torch.device(bench.device).type == "cuda"
    name = torch.cuda.get_device_name(bench.device) if is_gpu else bench.device
    print(f"PyTorch {torch.__version__} on {name}")
    torch.backends.cudnn.allow_tf32 = False
    bench.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(len(CORES))
    for title, load in bench.chosen(MODELS):
        compare_on_device(bench, title, *load())
