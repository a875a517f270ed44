"""A config in the form of torchd.yaml, as a ModelConfig message."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from torchd import _tensors, _values
from torchd._errors import InvalidArgumentError
from torchd._options import as_list
from torchd._schema import Message, message

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATIONS = {"batching": "max_wait", "auto_rollback": "period", "retention": "max_age"}


def _duration(value: object, key: str) -> str:
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.6f}s"
    found = re.fullmatch(rf"(\d+(?:\.\d*)?)({'|'.join(_SECONDS)})", str(value))
    if not found:
        raise InvalidArgumentError(f'{key} is {value!r}; expected a timedelta, or such as "5ms"')
    return f"{float(found[1]) * _SECONDS[found[2]]:.6f}s"


def _dtype(value: object) -> str:
    name = str(value).removeprefix("torch.")
    known = _tensors.BY_LIBRARY_NAME.get(name)
    return f"DTYPE_{known.name if known else name}"


def _values_of(values: Mapping[str, Any]) -> list[Any]:
    holder = message("Sample")
    for name, value in _values.flatten(values):
        _values.encode(holder.inputs.add(), name, value)
    return [json_format.MessageToDict(value) for value in holder.inputs]


def _as_protobuf_json(config: Mapping[str, Any]) -> dict[str, Any]:
    form = dict(config)
    for section, key in _DURATIONS.items():
        if section in form:
            form[section] = dict(form[section] or {})
            if key in form[section]:
                form[section][key] = _duration(form[section][key], f"{section}.{key}")
    rate = form.get("auto_rollback", {}).get("max_failure_rate")
    if isinstance(rate, str) and rate.endswith("%"):
        form["auto_rollback"]["max_failure_rate"] = float(rate[:-1]) / 100
    form["inputs"] = {
        name: {key: _dtype(value) if key == "dtype" else value for key, value in rules.items()}
        for name, rules in form.get("inputs", {}).items()
    }
    form["kinds"] = {
        name: {"parents": as_list(parents or ())} for name, parents in form.get("kinds", {}).items()
    }
    form["samples"] = [{"inputs": _values_of(sample)} for sample in form.get("samples", ())]
    form["gates"] = [
        {**gate, **{side: _values_of(gate.get(side, {})) for side in ("inputs", "outputs")}}
        for gate in form.get("gates", ())
    ]
    return form


def config_message(config: Mapping[str, Any]) -> Message:
    try:
        return json_format.ParseDict(_as_protobuf_json(config), message("ModelConfig"))
    except (json_format.ParseError, AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the config is wrong: {error}") from None
