"""Writes what goes beside the module, and puts the folder in place."""

import contextlib
import fnmatch
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchd import _tensors
from torchd._config import check_keys
from torchd._errors import ExportError, InvalidArgumentError
from torchd._export.adapter import Flattened
from torchd._export.capture import Saved
from torchd._export.renames import renames_of
from torchd._options import as_list
from torchd._state_dict import to_safetensors

_OWN_FILES = ("model.pt", "model.pt2", "model.safetensors", "sample-*.npy", "sample-*.json")


@contextlib.contextmanager
def staged(
    folder: Path, overwrite: bool, config: Mapping[str, Any], replaced: Sequence[str] = ()
) -> Iterator[Path]:
    """A hidden folder, which the daemon passes over. Its files go to `folder` if all goes well.

    An earlier export's files are then removed, as are others that match a pattern in `replaced`.
    """
    try:
        json.dumps(dict(config))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the config cannot be written as text: {error}") from None
    check_keys({k: v for k, v in config.items() if k not in ("samples", "gates")})
    for key in ("inputs", "checkpoint"):  # which `fill` adds to
        if not isinstance(config.get(key, {}), Mapping):
            raise InvalidArgumentError(f"the config's {key} is {config[key]!r}; expected a dict")
    if folder.exists() and not folder.is_dir():
        raise InvalidArgumentError(f"{str(folder)!r} is not a folder")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise InvalidArgumentError(
            f"{str(folder)!r} is not empty; overwrite=True replaces the model in it"
        )
    exists = folder.exists()
    staging = (folder if exists else folder.parent) / f".torchd-{secrets.token_hex(8)}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if not exists:
            staging.rename(folder)
            return
        written = sorted(str(f.relative_to(staging)) for f in staging.rglob("*") if f.is_file())
        for name in written:
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(staging / name, folder / name)
        for file in {file for pattern in (*_OWN_FILES, *replaced) for file in folder.glob(pattern)}:
            if file.name not in written and file.is_file():
                file.unlink()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _save_sample(tensor: torch.Tensor, stem: Path) -> str:
    dtype, shape = _tensors.type_of(tensor, "the example")
    if dtype.in_numpy:
        np.save(stem, tensor.numpy())
        return f"{stem.name}.npy"
    words = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    data = [words.get(str(number), number) for number in tensor.float().flatten().tolist()]
    text = json.dumps({"dtype": dtype.name, "shape": shape, "data": data})
    stem.with_suffix(".json").write_text(text)
    return f"{stem.name}.json"


def _checkpoint_rules(flat: Flattened, saved: Saved, unused: Sequence[str]) -> dict[str, Any]:
    """What lets the module's state dict fit a file that has more tensors, or fewer."""
    state = flat.module.state_dict()
    kept = {_tensors.identity_of(state[name]): name for name in saved.tensors if name in state}
    buffers = dict(flat.module.named_buffers(remove_duplicate=False))
    optional = [saved.prefix + n for n in saved.tensors if n not in state and n in buffers]
    # transformers loads weights into a finished model, so it makes nothing from them beforehand.
    derives_nothing = type(flat.module).__module__.startswith("transformers.")
    if derives_nothing:
        optional += [name for name in saved.unread if name in state]
    tied = {}
    for name in sorted(state.keys() - saved.tensors):
        if twin := kept.get(_tensors.identity_of(state[name])):
            tied[saved.prefix + name] = saved.prefix + twin
        elif saved.kept and state[name].is_floating_point() and not derives_nothing:
            if not any(fnmatch.fnmatchcase(name, pattern) for pattern in unused):
                raise ExportError(
                    f"the code never reads {name!r}, and {saved.kept[0]!r} may have been made from "
                    "it, which a push would not change; make that in forward, or if the weight is "
                    f"unused, give config={{'checkpoint': {{'optional': [{name!r}]}}}}"
                )
        else:
            optional.append(name)
    rules = {"optional": optional, "tied": tied, "rename": renames_of(flat.module)}
    return {key: value for key, value in rules.items() if value}


def _merged(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, list) and isinstance(theirs, list | tuple):
        return [*ours, *theirs]
    if isinstance(ours, dict) and isinstance(theirs, Mapping):
        return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
    return theirs


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON is YAML


def _yaml(config: Mapping[str, Any]) -> Iterator[str]:
    for section, value in config.items():
        if isinstance(value, dict) and value:
            yield f"{section}:\n"
            yield from (f"  {_text(key)}: {_text(member)}\n" for key, member in value.items())
        else:
            yield f"{section}: {_text(value)}\n"


def _write_description(module: torch.nn.Module, folder: Path) -> None:
    """A transformers model's config, which the daemon compares each pushed folder's with."""
    configs = (getattr(each, "config", None) for each in module.modules())
    config: Any = next((each for each in configs if hasattr(each, "to_json_string")), None)
    if config is not None:
        settings = json.loads(config.to_json_string(use_diff=False))
        settings.pop("transformers_weights", None)
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def fill(
    folder: Path,
    flat: Flattened,
    saved: Saved,
    shapes: Mapping[str, tuple[int, ...]],
    config: Mapping[str, Any],
) -> None:
    own_names = dict(zip(flat.example, saved.arguments, strict=True))
    inputs, sample = {}, dict(saved.other_inputs)
    for index, (name, tensor) in enumerate(flat.example.items()):
        rules: dict[str, Any] = {} if own_names[name] == name else {"rename": name}
        rules["dtype"] = _tensors.type_of(tensor, name)[0].name
        inputs[own_names[name]] = rules | ({"shape": shapes[name]} if tensor.ndim else {})
        sample[name] = _save_sample(tensor, folder / f"sample-{index}")
    ours: dict[str, Any] = {"inputs": inputs, "samples": [sample]}
    unused = as_list(config.get("checkpoint", {}).get("optional", ()))
    if checkpoint := _checkpoint_rules(flat, saved, unused):
        ours["checkpoint"] = checkpoint
    theirs = dict(config)
    theirs["inputs"] = {own_names.get(k, k): v for k, v in config.get("inputs", {}).items()}
    (folder / "torchd.yaml").write_text("".join(_yaml(_merged(ours, theirs))), "utf-8")
    _write_description(flat.module, folder)
    # With this file, a pull gives exactly the state dict, whatever the module's file holds.
    if saved.tensors and not saved.is_whole and (state := flat.module.state_dict()):
        to_safetensors(state, {"format": "pt"}, {}).tofile(folder / "model.safetensors")
