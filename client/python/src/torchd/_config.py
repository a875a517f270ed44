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

_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ns nsec nanosecond", 1e-9),
        ("us µs μs usec microsecond", 1e-6),
        ("ms msec millisecond", 1e-3),
        ("s sec second", 1),
        ("m min minute", 60),
        ("h hr hour", 3600),
        ("d day", 86400),
    )
    for name in names.split()
}
_DURATIONS = {"batching": "max_wait", "auto_rollback": "period", "retention": "max_age"}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_TIME = _NUMBER + r"([^\d.]+)"


def _squeezed(value: object) -> str:
    return str(value).lower().replace(" ", "")


def _duration(value: object, key: str) -> str:
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.6f}s"
    text = "0s" if str(value) == "0" else _squeezed(value)
    parts = [
        (float(number), unit.removesuffix("s") if len(unit) > 2 else unit)
        for number, unit in re.findall(_TIME, text)
    ]
    if not re.fullmatch(f"(?:{_TIME})+", text) or any(unit not in _SECONDS for _, unit in parts):
        raise InvalidArgumentError(f'{key} is {value!r}; expected a timedelta, or such as "5ms"')
    return f"{sum(number * _SECONDS[unit] for number, unit in parts):.6f}s"


def _size(value: str, key: str) -> int:
    found = re.fullmatch(rf"{_NUMBER}(?:([kmgt])(i?))?b?", _squeezed(value))
    if not found or not (found[2] or float(found[1]).is_integer()):
        raise InvalidArgumentError(f'{key} is {value!r}; expected bytes, or such as "64MiB"')
    unit: int = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return round(float(found[1]) * unit)


def _dtype(value: object, name: str) -> str:
    text = _squeezed(getattr(value, "__name__", value)).removeprefix("torch.")
    text = text.removeprefix("dtype_")
    known = _tensors.BY_LIBRARY_NAME.get(text) or _tensors.DTYPES.get(text.upper())
    if known is None:
        raise InvalidArgumentError(f'inputs.{name}.dtype is {value!r}; expected such as "F32"')
    return f"DTYPE_{known.name}"


def _set_switch(form: dict[str, Any], key: str, off: Any) -> None:
    """A section that turns something on by being there also takes True, False and None."""
    if key not in form or isinstance(form[key], Mapping):
        return
    if form[key] is not None and not isinstance(form[key], bool):
        raise InvalidArgumentError(f"{key} is {form[key]!r}; expected True, False or a dict")
    form[key] = off if form[key] is False else {}
    if form[key] is None:
        del form[key]


def _rules(rules: Mapping[str, Any], name: str) -> dict[str, Any]:
    form = dict(rules)
    if "dtype" in form:
        form["dtype"] = _dtype(form["dtype"], name)
    _set_switch(form, "pad", off=None)
    for key in ("shape", "trim"):
        if isinstance(form.get(key), int):
            form[key] = [form[key]]
    return form


def _values_of(values: Mapping[str, Any]) -> list[Any]:
    holder = message("Sample")
    for name, value in _values.flatten(values):
        _values.encode(holder.inputs.add(), name, value)
    return [json_format.MessageToDict(value) for value in holder.inputs]


def _as_protobuf_json(config: Mapping[str, Any]) -> dict[str, Any]:
    form = dict(config)
    _set_switch(form, "batching", off=None)
    _set_switch(form, "auto_rollback", off={"enabled": False})
    if form.get("max_run_time") is not None:
        form["max_run_time"] = _duration(form["max_run_time"], "max_run_time")
    if form.get("gates", ()) is None:
        del form["gates"]
    if "gates" in form and len(form["gates"]) == 0:
        form["no_gates"] = True
    for section, key in _DURATIONS.items():
        if section in form:
            form[section] = dict({} if form[section] is None else form[section])
            if key in form[section]:
                form[section][key] = _duration(form[section][key], f"{section}.{key}")
    for key in ("max_request_size", "max_run_memory"):
        if isinstance(form.get(key), str):
            form[key] = _size(form[key], key)
    if isinstance(form.get("source"), str):
        form["source"] = {"path": form["source"]}
    rate = form.get("auto_rollback", {}).get("max_failure_rate")
    if isinstance(rate, str) and rate.endswith("%"):
        form["auto_rollback"]["max_failure_rate"] = float(rate[:-1]) / 100
    for side in ("inputs", "outputs"):
        form[side] = {name: _rules(rules, name) for name, rules in form.get(side, {}).items()}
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
