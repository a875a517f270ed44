"""Sound inputs for each parser in parsers.cc, for the fuzzer to start from."""

import base64
import gzip
import io
import json
import re
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from PIL import Image

from tests.support.exporting import compile_package, program_bytes
from tests.support.hard_texts import hard_texts
from tests.support.modules import Mlp
from tests.support.paths import EXAMPLE, ROOT, SAMPLES
from tests.support.text_models import encoded
from tests.support.triton import MLP_CONFIG


def written(save, value, **options):
    file = io.BytesIO()
    save(value, file, **options)
    return file.getvalue()


def member(archive, ending):
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return opened.read(next(name for name in opened.namelist() if name.endswith(ending)))


def yaml_examples(*pages):
    texts = ((ROOT / f"docs/reference/{page}.md").read_text() for page in pages)
    return [block for text in texts for block in re.findall(r"```yaml\n(.*?)```", text, re.S)]


def checkpoints():
    """Each storage, and each safetensors file's data, has the 96 bytes that parsers.cc supplies."""
    base = torch.arange(24.0)
    views = {"a": base.view(4, 6), "tied": base.view(4, 6), "cut": base.view(2, 3, 4)[1:, :, ::2]}
    trees = [
        views,
        {"step": 12, "rate": 0.1, "note": "é", "model": views, "list": [None, True, (base,)]},
        {"p": torch.nn.Parameter(base), "c": torch.zeros(12, dtype=torch.cfloat).conj()},
        {"half": torch.zeros(48).bfloat16(), "u16": torch.zeros(48, dtype=torch.uint16)},
    ]
    zipped = [written(torch.save, tree, pickle_protocol=p) for tree in trees for p in (2, 4)]
    old = [written(torch.save, tree, _use_new_zipfile_serialization=False) for tree in trees[:3]]
    notes = {"version": 1, "kinds": {"a": "k"}, "requires_grad": ["a"], "ties": {"c": "a"}}
    r_layout = {"type": "state_dict", "version": 2, "requires_grad": {"a": True}}
    safe = [
        safetensors.torch.save({"a": torch.zeros(4, 4), "b": torch.zeros(4).long()}, metadata)
        for metadata in (None, {"__torchd__": json.dumps(notes)}, {"__r__": json.dumps(r_layout)})
    ]
    samples = [file for file in SAMPLES.rglob("*") if file.is_file() and file.stat().st_size < 8192]
    samples += (ROOT / "tests/e2e/r_files").glob("*.rds")
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"model": views, "step": 3}, checkpoint_id=folder, no_dist=True)
        distributed = Path(folder, ".metadata").read_bytes()
    return {
        "checkpoint": zipped + old + safe + [file.read_bytes() for file in samples],
        "pickle": [member(archive, "data.pkl") for archive in zipped],
        "safetensors": [file[8:-96] for file in safe],
        "index": [
            '{"metadata": {"total_size": 9}, "weight_map": {"a": "1.bin", "b": "d/2.bin"}}',
            distributed,
        ],
    }


def requests():
    arrays = [np.eye(3, dtype=">f4").T, np.arange(4), np.array(True), np.zeros(2, "c8")]
    x = {"name": "x", "datatype": "FP16", "shape": [2, 2]}
    text = {"name": "s", "datatype": "BYTES", "shape": [1]}
    plain = {
        "id": "1",
        "parameters": {"priority": 1, "timeout": 5, "binary_data_output": True},
        "inputs": [x | {"data": [[1, 2.5], [3e-2, -4]]}, text | {"data": ["é"]}],
        "outputs": [{"name": "y", "parameters": {"classification": 2, "binary_data": False}}],
    }
    binary = {"inputs": [each | {"parameters": {"binary_data_size": 8}} for each in (x, text)]}
    return {
        "array": [
            *(written(lambda array, file: np.save(file, array), array) for array in arrays),
            '[[1, 2.5], [NaN, "-Infinity"]]',
            '{"dtype": "BF16", "shape": [2], "data": [1, 2]}',
            "[true, false]".encode("utf-16"),
        ],
        "rest": [json.dumps(plain), json.dumps(binary).encode() + b"\0" + b"12345678\4\0\0\0text"],
        "compressed": [pack(b"a" * n) for pack in (gzip.compress, zlib.compress) for n in (9, 99)],
        "word": ["64MiB", "1.5 GB", "1h30m", "[::1]:80", "a.b:1", "/v2/a%20b/", "a*9*ab9", "fp16"],
    }


def settings():
    pbtxt = """
    dynamic_batching {preferred_batch_size: [4] max_queue_delay_microseconds: 9 priority_levels: 2}
    version_policy {specific {versions: [1, 3]}}  instance_group [{count: 2 kind: KIND_CPU}]
    model_warmup [{name: "w" batch_size: 2 inputs {
      key: "INPUT__0" value {data_type: TYPE_FP32 dims: [4] zero_data: true}}}]
    parameters {key: "INFERENCE_MODE" value {string_value: "true"}}
    """
    stored = (ROOT / "tests/released").glob("*/0.1.0/**/*")
    records = [
        data for file in stored if file.is_file() and (data := file.read_bytes())[:1] == b"{"
    ]
    return {
        "yaml": [
            *yaml_examples("configuration", "kinds", "versions", "rollout", "tuning"),
            (EXAMPLE / "digits/torchd.yaml").read_text(),
        ],
        "access": [re.sub(r"\w+\.token", "token", each) for each in yaml_examples("security")],
        "pbtxt": [MLP_CONFIG, MLP_CONFIG + pbtxt],
        "record": records + [record.splitlines()[0] for record in records],
    }


def packages():
    rows = {"x": {0: torch.export.Dim("rows", max=64)}}
    source = member(compile_package(Mlp(), (torch.zeros(2, 4),), None, rows), "wrapper.cpp")
    specs = [torch.utils._pytree.tree_structure(tree) for tree in (((1,), {"a": [1]}), {"b": 1})]
    return {
        "package_source": [source],
        "package_sizes": ["(-1L) + 2L*s0*s1, std::max(1L, c10::div_floor_integer(s1, 2L))"],
        "call_spec": [torch.utils._pytree.treespec_dumps(spec) for spec in specs],
    }


class Varied(torch.nn.Module):
    """Each of its tensors has the 96 bytes that parsers.cc supplies."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(6, 4))
        self.register_buffer("total", torch.zeros(24))

    def forward(self, x, scale):
        self.total += 1
        with torch.autocast("cpu"):
            y = x @ self.weight.T
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))
        return {"y": y.view(x.shape[0] * 2, -1) * scale, "parts": x[x > 0].sum().expand(4).split(2)}


def programs():
    rows = ({0: torch.export.Dim.AUTO}, None)
    files = [program_bytes(Varied(), (torch.ones(3, 4), 2), None, rows, d) for d in (False, True)]
    without_traces = [
        re.sub(rb'"stack_trace": "(\\.|[^"])*", ', b"", member(f, "model.json")) for f in files
    ]
    return {
        "program": [
            program + b"\0" + member(file, "weights_config.json")
            for program, file in zip(without_traces, files, strict=True)
        ],
        "program_guard": [
            "(-1) + (L['x'].size()[1] // 5) % 3 != 1 and not max(L['k'], 2, 3) / 2.5 <= 2 ** 3",
            "math.floor(torch.sym_float(L['d'].a[0].size()[0])) if L['k'] << 2 else abs(-1)",
            "Add(Mul(Integer(2), Symbol('s77', positive=True, integer=True)), Integer(1))",
        ],
    }


def tokenizers_and_images():
    texts = hard_texts(20, ["<m>"])
    vocab = {"[UNK]": 0, "a": 1, "##a": 2, "aa": 3, "<0x62>": 4}
    # A trie of 256 units that maps "a" to "xy".
    units = [0] * 256
    units[ord("a")] = ord("a") | 0x100 | 1 << 10
    units[ord("a") ^ 1] = 1 << 31
    charsmap = base64.b64encode(struct.pack("<257I", 1024, *units) + b"xy\0").decode()
    split = {"type": "Split", "pattern": {"Regex": r"\s+(?!\S)|\p{N}"}, "behavior": "Contiguous"}
    files = [
        {
            "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "a", "prepend_scheme": "first"},
            "model": {"type": "Unigram", "unk_id": 0, "vocab": [[x, -1.5] for x in vocab]},
        },
        {
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "aa"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]},
            "post_processor": {"type": "RobertaProcessing", "cls": ["a", 1], "sep": ["a", 1]},
            "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "a"]], "byte_fallback": True},
            "added_tokens": [{"id": 5, "content": "<m>", "lstrip": True, "special": True}],
        },
    ]
    classes = ["T5Tokenizer", "CLIPTokenizerFast", "PreTrainedTokenizerFast"]
    settings = [{"tokenizer_class": name, "model_max_length": 9} for name in classes]
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.radial_gradient("L").resize((9, 7))
    modes = {"JPEG": ["L", "RGB", "CMYK"], "PNG": ["P", "LA", "RGB"], "WEBP": ["RGB", "RGBA"]}
    return {
        "tokenizer_text": texts,
        "tokenizer_files": [
            "\n".join(vocab) + "\0{}\0" + texts[0],
            *(f"{json.dumps(f)}\0{json.dumps(s)}\0{texts[1]} aab" for f in files for s in settings),
        ],
        "image": [
            encoded(image.convert(mode), format, exif=exif, progressive=mode == "RGB")
            for format in modes
            for mode in modes[format]
        ],
    }


def seeds():
    return {
        name: [seed.encode() if isinstance(seed, str) else seed for seed in each]
        for name, each in (
            checkpoints()
            | requests()
            | settings()
            | packages()
            | programs()
            | tokenizers_and_images()
        ).items()
    }
