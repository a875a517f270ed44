"""Loads a transformers, sentence-transformers or timm model so that it can be exported."""

import dataclasses
import importlib
import inspect
import json
import math
from pathlib import Path
from typing import Any

import torch

from torchd._errors import ExportError, InvalidArgumentError
from torchd._export import renames
from torchd._export.hub_examples import example_and_free_sizes


@dataclasses.dataclass(frozen=True)
class Loaded:
    module: Any
    example: dict[str, Any]
    dynamic: dict[str, dict[int, str]]
    checkpoint: dict[str, Any]  # what lets the library's own files be pushed


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ExportError(f"this model needs {error.name}, which is not installed") from None


def _timm(source: str) -> Loaded:
    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    timm = _library("timm")
    model = timm.create_model(f"{place}:{source}", pretrained=True)
    size = timm.data.resolve_model_data_config(model)["input_size"]
    return Loaded(model, {"x": torch.rand(2, *size)}, {"x": {0: "batch"}}, {})


def _avoid_python_operators(model: Any) -> None:
    """By default, a mixture of experts calls an operator that transformers defines in Python."""
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")


class _SentenceModel(torch.nn.Module):
    """Names its tensors as its folder does: the encoder's as they are, and a step's by its path."""

    def __init__(self, model: Any, encoder: Any, paths: list[str]) -> None:
        super().__init__()
        for name, child in encoder.named_children():
            self.add_module(name, child)
        for path, step in list(zip(paths, model, strict=True))[1:]:
            self.add_module(path, step)
        self.__dict__.update(model=model, config=encoder.config)  # neither is a child

    def forward(self, **features: torch.Tensor) -> dict[str, torch.Tensor]:
        model = vars(self)["model"]
        features = model(features)
        return {
            "last_hidden_state": features["token_embeddings"],
            "sentence_embedding": features["sentence_embedding"][:, : model.truncate_dim],
        }


def _sentence_model(source: str, folder: Path, steps: list[Any], trusts: bool) -> Loaded:
    model = _library("sentence_transformers").SentenceTransformer(
        source, device="cpu", trust_remote_code=trusts, model_kwargs={"dtype": torch.float32}
    )
    encoder = model.eval()[0].auto_model
    encoder.config.use_cache = False
    _avoid_python_operators(encoder)
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None  # which no step reads, and which many folders lack
    module = _SentenceModel(model, encoder, [step["path"] for step in steps])
    example, dynamic = example_and_free_sizes(encoder, encoder.config, folder / steps[0]["path"])
    rename = {"0.model.*": "*", "0.auto_model.*": "*"}
    rename |= {f"{step['name']}.*": f"{step['path']}.*" for step in steps[1:]}
    rename |= renames.as_rules(renames.saved_names(encoder))
    return Loaded(module, example, dynamic, {"rename": rename, "optional": ["*pooler.*"]})


def _drop_missing(model: Any, example: dict[str, Any], missing: list[str]) -> None:
    """Removes the weights that the checkpoint lacks, which transformers has filled at random."""
    if any("pooler." in name for name in missing) and hasattr(model, "pooler"):
        model.pooler = None
    state = model.state_dict(keep_vars=True)
    parameters = {name: x for name, x in state.items() if name in missing and x.is_floating_point()}
    with torch.no_grad():
        for parameter in parameters.values():
            parameter.fill_(math.nan)
        outputs = model(**example).values() if parameters else ()
    if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in outputs):
        raise ExportError(
            f"the checkpoint lacks {sorted(parameters)}, which {type(model).__name__} needs; "
            "name another class with --class"
        )
    for name in parameters:
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, None)


def _transformers_model(
    source: str, folder: Path, class_name: str | None, encoder_only: bool, trusts: bool
) -> Loaded:
    transformers = _library("transformers")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusts)
    name = class_name or (config.architectures or ["AutoModel"])[0]
    if not class_name and (code := getattr(config, "auto_map", None)):
        name = next((auto for auto, own in code.items() if str(own).endswith(f".{name}")), name)
    cls = getattr(transformers, name, None)
    is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    if not is_model and not (cls and name.startswith("AutoModel")):
        raise InvalidArgumentError(f"transformers has no model {name!r}; name one with --class")
    whole, report = getattr(transformers, name).from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, trust_remote_code=trusts
    )
    _avoid_python_operators(whole)
    model = whole.get_encoder() if encoder_only else whole
    example, dynamic = example_and_free_sizes(model, whole.config, folder)
    inputs: dict[str, Any] = dict(example)
    whole.config.use_cache = False
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    prefix = next(f"{path}." for path, part in whole.named_modules() if part is model).lstrip(".")
    missing = [key.removeprefix(prefix) for key in report["missing_keys"] if key.startswith(prefix)]
    _drop_missing(model, inputs, missing)
    optional = sorted(f"*{key}" for key in (*report["unexpected_keys"], *missing))
    # The report leaves out what the class expects to find unused. Those are regular expressions.
    for pattern in sorted(whole._keys_to_ignore_on_load_unexpected or ()):
        text = pattern.replace(".*", "*").replace("\\", "")
        optional.append(f"*{text.strip('^$*')}*")
    if not prefix:
        return Loaded(model, inputs, dynamic, {"optional": optional})
    names = renames.saved_names(whole).items()
    rules = renames.as_rules(
        {saved: own.removeprefix(prefix) for saved, own in names if own.startswith(prefix)}
    )
    others = renames.as_rules(
        {saved: f"not {saved}" for saved, own in names if not own.startswith(prefix)}
    )
    # T5's encoder shares its embedding with the decoder, and the file has it under another name.
    state = whole.state_dict(keep_vars=True)
    inside = {id(x): name for name, x in model.state_dict(keep_vars=True).items()}
    tied = {
        saved: inside[id(state[own])]
        for saved, own in names
        if not own.startswith(prefix) and id(state.get(own)) in inside
    }
    return Loaded(
        model, inputs, dynamic, {"rename": rules, "tied": tied, "optional": [*optional, *others]}
    )


def load(
    source: str, folder: Path, class_name: str | None, encoder_only: bool, trusts: bool
) -> Loaded:
    """`source` is a folder or a name on the hub. `folder` has its files, apart from the weights."""
    listed = folder / "modules.json"
    steps = json.loads(listed.read_bytes()) if listed.exists() else []
    if len(steps) > 1 and not class_name and not encoder_only:
        return _sentence_model(source, folder, steps, trusts)
    if not (folder / "config.json").exists():
        raise InvalidArgumentError(f"{source!r} has no config.json")
    if "architecture" in json.loads((folder / "config.json").read_bytes()):
        return _timm(source)
    return _transformers_model(source, folder, class_name, encoder_only, trusts)
