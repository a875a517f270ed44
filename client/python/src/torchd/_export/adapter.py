"""Wraps any module so that it takes a list of tensors and gives a dict of them.

All formats then have the same names for inputs and outputs, which none would keep by itself.
"""

import contextlib
import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import torch

from torchd import _tensors
from torchd._errors import ExportError, InvalidArgumentError
from torchd._values import members_of

Tensors: TypeAlias = dict[str, torch.Tensor]

_REGISTRIES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(
            f"the module is a {type(module).__name__}; expected an nn.Module"
        )
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    was_training = getattr(module, "training", False)
    module.eval()
    try:
        with _uncompiled(module):
            yield
    finally:
        module.train(was_training)  # a module may do more there than set its flag
        for part, mode in modes:
            part.training = mode


@contextlib.contextmanager
def _with_attributes(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets plain attributes of modules, and afterwards restores all that those modules had."""
    changes = list(changes)
    before = [(vars(part), dict(vars(part))) for part, _, _ in changes]
    try:
        for part, name, value in changes:
            vars(part)[name] = value
        yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)


def _uncompiled(module: Any) -> contextlib.AbstractContextManager[None]:
    """The tracer refuses what torch.compile made, which would also compile at each size tried."""
    changes = []
    for part in module.modules():
        if vars(part).get("_compiled_call_impl"):
            changes.append((part, "_compiled_call_impl", None))
        if "_orig_mod" in part._modules:
            changes.append((part, "forward", part._orig_mod))
    return _with_attributes(changes)


def _unwrapped(module: Any) -> Any:
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


@contextlib.contextmanager
def keeping_buffers(module: Any) -> Iterator[list[str]]:
    """Undoes what a run writes to buffers, as the daemon does. Lists those that were written."""
    before = [
        (part, name, buffer, buffer.clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]
    written: list[str] = []
    try:
        yield written
    finally:
        for part, name, buffer, copy in before:
            if getattr(part, name) is not buffer:
                written.append(name)
                setattr(part, name, buffer)
            if _tensors.to_bytes(buffer) != _tensors.to_bytes(copy):
                written.append(name)
                buffer.copy_(copy)


def _map_leaves(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    members = members_of(value)
    if members is None:
        return change(name, value)
    new = {key: _map_leaves(member, f"{name}.{key}", change) for key, member in members}
    if isinstance(value, Mapping):
        return new
    return type(value)(**new) if hasattr(value, "_fields") else type(value)(new.values())


def _outputs_of(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    members = members_of(value)
    if members is None and dataclasses.is_dataclass(value):
        members = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif members is not None:
        is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
        owner = name or ("output" if is_list else "")
        for key, member in members:
            yield from _outputs_of(member, f"{owner}.{key}" if owner else str(key))
    elif value is not None:
        hint = "; add use_cache=False to the inputs" if "Cache" in type(value).__name__ else ""
        raise ExportError(
            f"output {name or 'output'!r} is a {type(value).__name__}; expected tensors{hint}"
        )


def _signature_of(module: Any) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    schema = cast(Any, module.forward).schema
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(a.name, kind) for a in schema.arguments[1:]])


def _identifiers(names: Iterable[str]) -> list[str]:
    taken = ["self"]
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while identifier in taken or keyword.iskeyword(identifier):
            identifier += "_"
        taken.append(identifier)
    return taken[1:]


class Flattened:
    """A module and its example, whose tensors go by their names on the wire."""

    def __init__(self, module: Any, example_inputs: Any) -> None:
        self.module = _unwrapped(module)
        self._positional, self._keywords = self._arguments(example_inputs)
        self.example, self.constants = self._leaves(example_inputs)
        if not self.example:
            raise InvalidArgumentError("example_inputs has no tensor")
        for name, tensor in {**self.module.state_dict(), **self.example}.items():
            if not isinstance(tensor, torch.Tensor):
                raise ExportError(f"{name!r} in the state dict is no tensor")
            _tensors.type_of(tensor, repr(name))
            if tensor.device.type != "cpu":
                raise InvalidArgumentError(f"{name!r} is on {tensor.device}; export on the CPU")
        self.identifiers = _identifiers(self.example)
        self.writes_to_itself = False
        try:
            self.outputs = self.run(self.example)
        except ExportError:
            raise
        except Exception as error:
            raise InvalidArgumentError(f"the module fails on example_inputs: {error}") from error
        if not self.outputs:
            raise ExportError("the module gives no tensor")
        self._caches = self._find_caches()

    def _find_caches(self) -> list[tuple[Any, str, None]]:
        """The plain attributes whose tensors the module makes again when it finds them None."""
        owners: dict[str, dict[Any, torch.Tensor]] = {}
        for part in self.module.modules():
            for name, value in vars(part).items():
                if isinstance(value, torch.Tensor):
                    owners.setdefault(name, {})[part] = value
        caches = []
        for name, tensors in owners.items():
            with _with_attributes((part, name, None) for part in tensors):
                with contextlib.suppress(Exception):
                    self.run(self.example)
                for part, tensor in tensors.items():
                    remade = vars(part).get(name)
                    if isinstance(remade, torch.Tensor) and torch.equal(remade, tensor):
                        caches.append((part, name, None))
        return caches

    def without_caches(self) -> contextlib.AbstractContextManager[None]:
        """A full cache would be captured as a constant, and not as what it is made from."""
        return _with_attributes(self._caches)

    def _arguments(self, inputs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The positional arguments, and the keyword ones, each by name."""
        if isinstance(inputs, Mapping):
            return {}, dict(inputs)
        values = inputs if isinstance(inputs, tuple | list) else (inputs,)
        signature = _signature_of(self.module)
        try:
            bound = signature.bind_partial(*values).arguments
        except TypeError as error:
            hint = "; as one argument, a list goes in a tuple" if isinstance(inputs, list) else ""
            raise InvalidArgumentError(f"the inputs do not fit forward: {error}{hint}") from None
        named: dict[str, Any] = {}
        for name, value in bound.items():
            if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
                named |= {f"{name}.{index}": member for index, member in enumerate(value)}
            else:
                named[name] = value
        return named, {}

    def _leaves(self, inputs: Any) -> tuple[Tensors, dict[str, Any]]:
        tensors: Tensors = {}
        constants: dict[str, Any] = {}

        def note(name: str, leaf: Any) -> None:
            if name in tensors:
                raise InvalidArgumentError(f"two inputs are named {name!r}")
            if isinstance(leaf, torch.Tensor):
                tensors[name] = leaf.detach().clone(memory_format=torch.contiguous_format)
            elif _tensors.is_tensor(leaf):
                raise InvalidArgumentError(f"input {name!r} is an array; use torch.from_numpy")
            else:
                constants[name] = leaf

        for arguments in self._arguments(inputs):
            for name, value in arguments.items():
                _map_leaves(value, name, note)
        return tensors, constants

    def inputs_like_example(self, inputs: Any) -> Tensors:
        tensors, constants = self._leaves(inputs)
        if tensors.keys() != self.example.keys() or not all(
            name in self.constants and self.constants[name] == value
            for name, value in constants.items()
        ):
            raise InvalidArgumentError(
                f"each of check_inputs must have the example's tensors, {list(self.example)}, and "
                f"no other values for its constants; one has {[*tensors, *constants]}"
            )
        return {name: tensors[name] for name in self.example}

    def call(self, module: Any, inputs: Tensors) -> Tensors:
        """Calls the module, or one with its signature."""

        def fill(arguments: dict[str, Any]) -> dict[str, Any]:
            return {name: _map_leaves(value, name, inputs.get) for name, value in arguments.items()}

        result = module(*fill(self._positional).values(), **fill(self._keywords))
        outputs = list(_outputs_of(result))
        if len(dict(outputs)) < len(outputs):
            raise ExportError(f"two outputs have one name, among {[name for name, _ in outputs]}")
        return dict(outputs)

    def run(self, inputs: Tensors) -> Tensors:
        """Changes neither the inputs nor the module."""
        with keeping_buffers(self.module) as written:
            outputs = self.call(self.module, {name: t.clone() for name, t in inputs.items()})
            outputs = {name: tensor.clone() for name, tensor in outputs.items()}
        self.writes_to_itself |= bool(written)
        return outputs

    def as_module(self, owner: str = "") -> torch.nn.Module:
        """Its parts are the module's own, under their own names unless there is an `owner`."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = ["self", *self.identifiers]
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

        def forward(*args: Any, **kwargs: Any) -> Tensors:
            tensors = signature.bind(*args, **kwargs).args[1:]
            return self.call(self.module, dict(zip(self.example, tensors, strict=True)))

        vars(forward)["__signature__"] = signature  # all formats name their inputs by it
        members = {"forward": forward, "__module__": "torchd"}
        adapter: torch.nn.Module = type(type(self.module).__name__, (torch.nn.Module,), members)()
        if owner:
            adapter.add_module(owner, self.module)
        else:
            vars(adapter).update({name: getattr(self.module, name) for name in _REGISTRIES})
        adapter.training = False
        return adapter
