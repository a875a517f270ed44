"""State dicts, to and from the bytes of a safetensors file."""

import collections
import json
import struct
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from torchd import _tensors
from torchd._errors import InvalidArgumentError

_METADATA = "__metadata__"
_ANNOTATIONS = "__torchd__"
_PART_OF = {"C32": "F16", "C128": "F64"}  # safetensors lacks these, and stores them as pairs
_WHOLE_OF = {part: whole for whole, part in _PART_OF.items()}
_ORDER = {name: -place for place, name in enumerate(_tensors.DTYPES)}


class StateDict(dict[str, Any]):
    """Tensors by name, and the version that they are from."""

    version: int
    metadata: dict[str, str]
    kinds: dict[str, str]
    """By name, for the tensors that have a kind."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles as a module's state dict does, so that torch.load with weights_only reads it.
        return collections.OrderedDict, (), None, None, iter(self.items())


def is_storable(value: object) -> bool:
    return _tensors.is_tensor(value) or isinstance(value, np.generic)


def _plain(value: Any) -> Any:
    if is_storable(value):
        plain = value.tolist()
        if not isinstance(plain, np.generic):
            return plain
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


def _metadata_of(metadata: Mapping[str, object]) -> dict[str, str]:
    texts = {}
    for key, value in metadata.items():
        if not isinstance(key, str) or key == _ANNOTATIONS:
            raise InvalidArgumentError(
                f"metadata has the key {key!r}; expected a str other than {_ANNOTATIONS!r}"
            )
        try:
            texts[key] = value if isinstance(value, str) else json.dumps(value, default=_plain)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"metadata {key!r} must be a str or JSON: {error}") from None
    return texts


def _check_entry(name: object, value: object) -> None:
    if not isinstance(name, str) or name == _METADATA:
        raise InvalidArgumentError(f"a tensor cannot be named {name!r}")
    if not is_storable(value):
        hint = "If it holds the weights, push it alone. " if isinstance(value, Mapping) else ""
        raise InvalidArgumentError(
            f"{name!r} is a {type(value).__name__}; expected a tensor or an array. {hint}"
            f"To leave it out, pass ignore={name!r}"
        )


def to_safetensors(
    state: Mapping[str, Any],
    metadata: Mapping[str, object],
    kinds: Mapping[str, str],
    on_written: Callable[[_tensors.Bytes], object] = lambda _: None,
) -> _tensors.Bytes:
    """A copy of the tensors as one file. Tied tensors are stored once.

    `on_written` gets each part of the file, in order.
    """
    if unknown := kinds.keys() - state.keys():
        raise InvalidArgumentError(f"kinds names {sorted(unknown)}, which the state dict lacks")
    annotations: dict[str, Any] = {"kinds": dict(kinds), "ties": {}, "complex": []}
    first_names: dict[Hashable, str] = {}
    tensors: dict[str, Any] = {}
    types: dict[str, tuple[_tensors.DType, list[int]]] = {}
    for name, value in state.items():
        tensor = np.asarray(value) if isinstance(value, np.generic) else value
        _check_entry(name, tensor)
        its_type = _tensors.type_of(tensor, f"tensor {name!r}")
        first = first_names.setdefault(_tensors.identity_of(tensor), name)
        if first != name and _tensors.byte_size(tensor):
            annotations["ties"][name] = first
        else:
            tensors[name], types[name] = tensor, its_type

    entries: dict[str, Any] = {}
    end = 0
    # The widest first, which leaves each aligned.
    for name in sorted(types, key=lambda n: (-types[n][0].size, _ORDER[types[n][0].name], n)):
        dtype, shape = types[name][0].name, types[name][1]
        if dtype in _PART_OF:
            annotations["complex"].append(name)
            dtype, shape = _PART_OF[dtype], [*shape, 2]
        start, end = end, end + _tensors.byte_size(tensors[name])
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}

    header = _header(entries, _metadata_of(metadata), {k: v for k, v in annotations.items() if v})
    padding = -len(header) % 16  # in memory only, for complex128
    file = np.empty(padding + len(header) + end, np.uint8)[padding:]
    file[: len(header)] = np.frombuffer(header, np.uint8)
    on_written(file[: len(header)])
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        part = file[len(header) + start : len(header) + end]
        _tensors.copy_into(part, tensors[name])
        on_written(part)
    return file


def _header(entries: dict[str, Any], texts: dict[str, str], annotations: dict[str, Any]) -> bytes:
    if annotations:
        # transformers refuses a file whose only metadata is someone else's.
        texts = texts or {"format": "pt"}
        texts[_ANNOTATIONS] = json.dumps({"version": 1, **annotations})
    if texts:
        entries = {_METADATA: dict(sorted(texts.items())), **entries}
    try:
        text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"names and metadata must be valid Unicode: {error}") from None
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def from_safetensors(file: _tensors.Bytes, framework: _tensors.Framework) -> StateDict:
    """The tensors and kinds of a file that the daemon wrote. They share its memory."""
    body = 8 + int.from_bytes(file[:8].tobytes(), "little")
    entries = json.loads(file[8:body].tobytes())
    annotations = json.loads(entries.pop(_METADATA, {}).get(_ANNOTATIONS, "{}"))
    state = StateDict()
    for name, entry in entries.items():
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if name in annotations.get("complex", ()):
            dtype, shape = _WHOLE_OF[dtype], shape[:-1]
        data = file[body + start : body + end]
        state[name] = _tensors.from_bytes(data, dtype, shape, framework, f"tensor {name!r}")
    for name, stored in annotations.get("ties", {}).items():
        state[name] = state[stored]
    state.kinds = annotations.get("kinds", {})
    return state
