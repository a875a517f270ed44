"""transformers gives some tensors other names in its files than in memory."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

import torch

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def _outermost_models(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{prefix}{name}.")


def saved_names(model: Any) -> dict[str, str]:
    """Maps what save_pretrained() calls each tensor to its name in memory.

    Leaves out a tensor that is split or joined on the way.
    """
    state = model.state_dict(keep_vars=True)
    try:
        loading: Any = importlib.import_module("transformers.core_model_loading")
    except ModuleNotFoundError:  # before its version 5, the names are the same
        return {name: name for name in state}
    # Each name gets an object of its own, so that tied names are told apart.
    stand_ins = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    saved = loading.revert_weight_conversion(model, dict(stand_ins))
    return {name: names[id(tensor)] for name, tensor in saved.items() if id(tensor) in names}


def as_rules(names: dict[str, str]) -> dict[str, str]:
    """The names that differ, as rules for checkpoint.rename, with '*' for the layers' numbers."""
    targets: dict[str, set[str]] = {}
    for saved, own in names.items():
        keeps_numbers = _NUMBER.findall(saved) == _NUMBER.findall(own)
        targets.setdefault(_NUMBER.sub("*", saved), set()).add(
            _NUMBER.sub("*", own) if keeps_numbers else ""
        )
    rules: dict[str, str] = {}
    for saved, own in names.items():
        pattern, target = _NUMBER.sub("*", saved), _NUMBER.sub("*", own)
        if saved != own:
            rules |= {pattern: target} if targets[pattern] == {target} else {saved: own}
    return rules


def renames_of(module: Any) -> dict[str, str]:
    """Lets the files that transformers saves fit `module`, or the only such model inside it."""
    models = list(_outermost_models(module))
    if len(models) != 1:
        return {}
    ((owner, model),) = models
    names = saved_names(model)
    # The daemon drops a prefix that all the module's names have.
    if owner and len(names) < len(module.state_dict()):
        return {}
    return as_rules(names)
