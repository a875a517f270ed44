"""Saves a module in each format, and loads it back."""

import contextlib
import dataclasses
import functools
import importlib
import json
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchd._errors import ExportError
from torchd._export import guards
from torchd._export.adapter import Flattened, Tensors, keeping_buffers
from torchd._export.sizes import Axis, resized


@dataclasses.dataclass(frozen=True)
class Saved:
    load: Callable[[Tensors], Callable[[Tensors], Tensors]]  # the file, with these new weights
    axes: list[Axis]
    arguments: list[str]  # the file's own names for the example's tensors
    tensors: list[str]  # the module's names for the weights that the file has
    other_inputs: dict[str, Any] = dataclasses.field(default_factory=dict)  # not fixed in the code
    prefix: str = ""  # what the file puts before the names in `tensors`
    allows: Callable[[Tensors], bool] = lambda inputs: True  # by the guards on their sizes
    kept: Sequence[str] = ()  # plain tensors that a package holds
    unread: Sequence[str] = ()  # `tensors` that the code never reads
    is_whole: bool = False  # the file has exactly the module's state dict


def _example_of(flat: Flattened, axes: list[Axis]) -> Tensors:
    """By the adapter's names."""
    # A size of 1 would be built into the code.
    inputs = resized(flat.example, {axis: 2 for axis in axes if axis.size == 1})
    return dict(zip(flat.identifiers, map(torch.clone, inputs.values()), strict=True))


@contextlib.contextmanager
def _jit() -> Iterator[Any]:
    jit: Any = torch.jit
    with warnings.catch_warnings():
        # The comparison in verify.py catches what the tracer can only warn of.
        for category in (jit.TracerWarning, DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        yield jit


def _unread_by(trace: Any) -> list[str]:
    graph = trace.inlined_graph
    paths = {next(graph.inputs()).unique(): ""}
    for node in graph.findAllNodes("prim::GetAttr"):
        paths[node.output().unique()] = paths.get(node.input().unique(), "") + node.s("name") + "."
    read = set(paths.values())
    return [name for name in trace.state_dict() if name + "." not in read]


def torchscript(flat: Flattened, axes: list[Axis], folder: Path) -> Saved:
    """Traces the module, unless it is TorchScript already."""
    path, script = str(folder / "model.pt"), flat.module
    try:
        with keeping_buffers(flat.module), flat.without_caches(), _jit() as jit:
            if not isinstance(script, jit.ScriptModule):
                example = tuple(_example_of(flat, axes).values())
                script = jit.trace(flat.as_module(), example, strict=False, check_trace=False)
        with _jit() as jit:
            jit.save(script, path)
    except Exception as error:
        raise ExportError(f"the module cannot be traced: {error}") from error

    def load(weights: Tensors) -> Callable[[Tensors], Tensors]:
        with _jit() as jit:
            loaded = jit.load(path)
        for name, tensor in loaded.state_dict(keep_vars=True).items():
            if name in weights:
                tensor.data = weights[name].clone()
        if script is flat.module:
            return functools.partial(flat.call, loaded)
        return lambda inputs: dict(loaded(*inputs.values()))

    tensors = list(script.state_dict())
    if script is flat.module:
        return Saved(load, axes, list(flat.example), tensors, flat.constants)
    with _jit() as jit:  # saving can rename an argument
        arguments = [each.name for each in jit.load(path).forward.schema.arguments[1:]]
    return Saved(load, axes, arguments, tensors, unread=_unread_by(script))


def _owner_in_package(flat: Flattened) -> str:
    # The compiler does not mark a tensor as a weight if its name starts with a digit, as in an
    # nn.Sequential. Under this name it does, and the daemon still fits the module's state dict.
    names = [name for name, _ in (*flat.module.named_parameters(), *flat.module.named_buffers())]
    return "model" if any(name[0].isdigit() for name in names) else ""


def _program(flat: Flattened, axes: list[Axis], dims: list[Any], owner: str) -> Any:
    shapes: dict[str, dict[int, Any]] = {name: {} for name in flat.example}
    for axis, dim in zip(axes, dims, strict=True):
        for name, dimension in axis.places:
            shapes[name][dimension] = dim
    named = dict(zip(flat.identifiers, shapes.values(), strict=True))
    with keeping_buffers(flat.module), flat.without_caches():
        example = _example_of(flat, axes)
        adapter = flat.as_module(owner)
        return torch.export.export(adapter, (), example, dynamic_shapes=named)


def _free_program(flat: Flattened, axes: list[Axis], owner: str = "") -> Any:
    return _program(flat, axes, [torch.export.Dim.AUTO] * len(axes), owner)


def _with_ranges(exported: Any, flat: Flattened, axes: list[Axis], may_fix: bool) -> list[Axis]:
    """The axes that vary in a program from `_free_program`, with its bounds for them."""
    values = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    inputs = dict(zip(flat.example, exported.graph_signature.user_inputs, strict=True))
    found = []
    for axis in axes:
        name, dimension = axis.places[0]
        size = values[inputs[name]].shape[dimension]
        if isinstance(size, int) or size.node.expr not in exported.range_constraints:
            continue
        bounds = exported.range_constraints[size.node.expr]
        least = 1 if bounds.lower <= 2 else int(bounds.lower)  # export gives 2 for any free size
        most = int(bounds.upper) if bounds.upper < 2**62 else None
        found.append(dataclasses.replace(axis, least=least, most=most))
    if len(found) < len(axes) and not may_fix:
        raise ValueError("it fixes or constrains a size that `dynamic` names")
    return found


def _unread_in(exported: Any) -> list[str]:
    used = {node.name for node in exported.graph.nodes if node.users}
    read = {spec.target for spec in exported.graph_signature.input_specs if spec.arg.name in used}
    state = exported.state_dict
    storages = {state[name].untyped_storage().data_ptr() for name in read & state.keys()}
    return [name for name in state if state[name].untyped_storage().data_ptr() not in storages]


def _guards_in(path: Path, names: list[str]) -> Callable[[Tensors], bool]:
    """A program's guards are Python expressions, in which `L` has the inputs."""
    with zipfile.ZipFile(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/models/model.json"))
        codes = [
            compile(text, "guard", "eval")
            for text in json.loads(archive.read(member))["guards_code"]
        ]

    def allows(inputs: Tensors) -> bool:
        scope = {"L": dict(zip(names, inputs.values(), strict=True)), "math": math, "torch": torch}
        with contextlib.suppress(ZeroDivisionError):
            return all(eval(code, scope) for code in codes)
        return False

    return allows


def _load_program(path: Path) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(path)


def _warn_of_custom_operators(exported: Any) -> None:
    targets = (node.target for part in exported.graph_module.modules() for node in part.graph.nodes)
    names = {target.name() for target in targets if isinstance(target, torch._ops.OpOverload)}
    if custom := sorted(name for name in names if not name.startswith(("aten::", "prims::"))):
        warnings.warn(
            f"the program calls {', '.join(custom)}, which torchd needs a C++ --library for",
            stacklevel=4,
        )


def program(flat: Flattened, axes: list[Axis], folder: Path, may_fix: bool) -> Saved:
    """With `may_fix`, sizes that torch.export cannot leave free stay as in the example."""
    path = folder / "model.pt2"
    try:
        exported = _free_program(flat, axes)
        ranged = _with_ranges(exported, flat, axes, may_fix)
        for part in exported.graph_module.modules():
            for node in part.graph.nodes:
                node.meta.pop("stack_trace", None)  # which has this machine's paths
        torch.export.save(exported, path)
        _load_program(path)  # PyTorch cannot read back all that it writes
    except Exception as error:
        if may_fix and (batch_only := [axis for axis in axes if axis.is_batch]) != axes:
            return program(flat, batch_only, folder, may_fix)
        raise ExportError(
            f"torch.export cannot capture the module: {error}\nIf it branches on values, use "
            'torch.cond or export torch.jit.script(module). Otherwise try format="torchscript"'
        ) from error
    _warn_of_custom_operators(exported)

    def load(weights: Tensors) -> Callable[[Tensors], Tensors]:
        loaded = _load_program(path)
        for name, tensor in loaded.state_dict.items():
            tensor.data = weights.get(name, tensor).detach().clone()
        run = loaded.module()
        return lambda inputs: run(**dict(zip(flat.identifiers, inputs.values(), strict=True)))

    return Saved(
        load,
        ranged,
        flat.identifiers,
        list(exported.state_dict),
        allows=_guards_in(path, flat.identifiers),
        unread=_unread_in(exported),
        is_whole=exported.state_dict.keys() == flat.module.state_dict().keys(),
    )


def _program_to_compile(
    flat: Flattened, axes: list[Axis], may_fix: bool
) -> tuple[Any, list[Axis], list[guards.Guard]]:
    """Tries named sizes first, as torch then assumes less. Either kind can leave guards."""
    batch_only = [axis for axis in axes if axis.is_batch]
    try:
        owner = _owner_in_package(flat)
        ranged = _with_ranges(_free_program(flat, axes, owner), flat, axes, may_fix) if axes else []
        # The daemon tries for itself whether a package can take a batch of 1.
        ranged = [
            axis if axis.is_batch else dataclasses.replace(axis, least=max(axis.least, 2))
            for axis in ranged
        ]
        dims = [
            torch.export.Dim(f"size{index}", min=axis.least, max=axis.most)
            for index, axis in enumerate(ranged)
        ]
        try:
            exported = _program(flat, ranged, dims, owner)
        except Exception:
            if may_fix and batch_only != axes:
                raise
            exported = _free_program(flat, ranged, owner)
        return exported, ranged, guards.guards_of(exported, flat.identifiers)
    except Exception as error:
        if may_fix and batch_only != axes:
            return _program_to_compile(flat, batch_only, may_fix)
        raise ExportError(f"torch.export cannot capture the module: {error}") from error


def package(
    flat: Flattened, axes: list[Axis], folder: Path, settings: Mapping[str, Any], may_fix: bool
) -> Saved:
    """With `may_fix`, sizes that the compiler cannot leave free stay as in the example."""
    path = str(folder / "model.pt2")
    exported, axes, size_guards = _program_to_compile(flat, axes, may_fix)
    inductor: Any = importlib.import_module("torch._inductor")
    try:
        metadata = {**settings.get("aot_inductor.metadata", {}), **guards.as_metadata(size_guards)}
        settings = {
            "always_keep_tensor_constants": True,
            **settings,
            "aot_inductor.metadata": metadata,
        }
        with keeping_buffers(flat.module):
            inductor.aoti_compile_and_package(
                exported, package_path=path, inductor_configs=settings
            )
        tensors = inductor.aoti_load_package(path).get_constant_fqns()
    except Exception as error:
        raise ExportError(f"AOTInductor cannot compile the module: {error}") from error

    prefix = f"{owner}." if (owner := _owner_in_package(flat)) else ""
    tensors = [name.removeprefix(prefix) for name in tensors]

    def load(weights: Tensors) -> Callable[[Tensors], Tensors]:
        loaded = inductor.aoti_load_package(path)
        if constants := {prefix + name: weights[name] for name in tensors if name in weights}:
            loaded.load_constants(constants, check_full_update=False)
        return lambda inputs: loaded(**dict(zip(flat.identifiers, inputs.values(), strict=True)))

    # The others are literals in the code.
    kept = [
        name for name in exported.graph_signature.lifted_tensor_constants if "lifted" not in name
    ]

    def allows(inputs: Tensors) -> bool:
        shapes = (each.shape for each in inputs.values())
        return guards.all_hold(size_guards, dict(zip(flat.identifiers, shapes, strict=True)))

    return Saved(load, axes, flat.identifiers, tensors, {}, prefix, allows, kept)
