"""Sends a config in the form of torchd.yaml. The daemon parses it."""

import datetime
import json
from collections.abc import Iterable, Mapping
from typing import Any

from torchd import _values
from torchd._errors import InvalidArgumentError
from torchd._schema import Message, message


def _as_json(value: Any) -> Any:
    """Turns every single value to text, as it would be written in torchd.yaml."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {_as_json(key): _as_json(member) for key, member in value.items()}
    if isinstance(value, Iterable):
        return [_as_json(member) for member in value]
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.6f}s"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if value is None else str(getattr(value, "__name__", value))  # as for np.float32


def _encode(values: Mapping[str, Any], target: Message) -> None:
    for name, value in _values.flatten(values):
        _values.encode(target.add(), name, value)


def config_message(config: Mapping[str, Any]) -> Message:
    """The values of samples and gates go as messages, and all other keys as JSON."""
    result = message("ModelConfig")
    try:
        rest = dict(config)
        for sample in rest.pop("samples", ()):
            _encode(sample, result.samples.add().inputs)
        if rest.get("gates") is not None:
            rest["gates"] = [dict(gate) for gate in rest["gates"]]
            for gate in rest["gates"]:
                target = result.gates.add()
                _encode(gate.pop("inputs", {}), target.inputs)
                _encode(gate.pop("outputs", {}), target.outputs)
        result.json = json.dumps(_as_json(rest))
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the config is wrong: {error}") from None
    return result


def check_keys(section: object, schema: Any = None) -> None:
    """Refuses a key that the ModelConfig message lacks, for `export`, which has no daemon."""
    schema = schema or message("ModelConfig").DESCRIPTOR
    for key, value in section.items() if isinstance(section, Mapping) else ():
        field = schema.fields_by_name.get("value" if schema.GetOptions().map_entry else key)
        if field is None:
            raise InvalidArgumentError(
                f"the config has the unknown key {key!r}; the keys there are "
                + ", ".join(schema.fields_by_name)
            )
        if field.message_type is not None:
            check_keys(value, field.message_type)
