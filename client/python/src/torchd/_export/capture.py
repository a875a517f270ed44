"""Saves a module in each format, and loads it back."""

import contextlib
import dataclasses
import functools
import importlib
import warnings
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
    size_guards: Sequence[guards.Guard] = ()
    kept: Sequence[str] = ()  # plain tensors that a package holds
    unread: Sequence[str] = ()  # `tensors` that a trace never reads

    def allows(self, inputs: Tensors) -> bool:
        shapes = dict(zip(self.arguments, (each.shape for each in inputs.values()), strict=True))
        return guards.all_hold(self.size_guards, shapes)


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


def _program(flat: Flattened, axes: list[Axis], dims: list[Any]) -> Any:
    shapes: dict[str, dict[int, Any]] = {name: {} for name in flat.example}
    for axis, dim in zip(axes, dims, strict=True):
        for name, dimension in axis.places:
            shapes[name][dimension] = dim
    named = dict(zip(flat.identifiers, shapes.values(), strict=True))
    with keeping_buffers(flat.module), flat.without_caches():
        example = _example_of(flat, axes)
        adapter = flat.as_module(_owner_in_package(flat))
        return torch.export.export(adapter, (), example, dynamic_shapes=named)


def _with_ranges(flat: Flattened, axes: list[Axis]) -> list[Axis]:
    """The axes that torch.export lets vary, with the bounds that it finds for them."""
    program = _program(flat, axes, [torch.export.Dim.AUTO] * len(axes))
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs = dict(zip(flat.example, program.graph_signature.user_inputs, strict=True))
    found = []
    for axis in axes:
        name, dimension = axis.places[0]
        size = values[inputs[name]].shape[dimension]
        if isinstance(size, int) or size.node.expr not in program.range_constraints:
            continue
        bounds = program.range_constraints[size.node.expr]
        # The daemon tries for itself whether a batch of 1 works.
        least = 1 if bounds.lower <= 2 and axis.is_batch else max(int(bounds.lower), 2)
        most = int(bounds.upper) if bounds.upper < 2**62 else None
        found.append(dataclasses.replace(axis, least=least, most=most))
    return found


def _safe_program(
    flat: Flattened, axes: list[Axis], may_fix: bool
) -> tuple[Any, list[Axis], list[guards.Guard]]:
    """Tries named sizes first, as torch then assumes less. Either kind can leave guards."""
    batch_only = [axis for axis in axes if axis.is_batch]
    try:
        ranged = _with_ranges(flat, axes) if axes else []
        if len(ranged) < len(axes) and not may_fix:
            raise ValueError("it fixes or constrains a size that `dynamic` names")
        dims = [
            torch.export.Dim(f"size{index}", min=axis.least, max=axis.most)
            for index, axis in enumerate(ranged)
        ]
        try:
            program = _program(flat, ranged, dims)
        except Exception:
            if may_fix and batch_only != axes:
                raise
            program = _program(flat, ranged, [torch.export.Dim.AUTO] * len(ranged))
        return program, ranged, guards.guards_of(program, flat.identifiers)
    except Exception as error:
        if may_fix and batch_only != axes:
            return _safe_program(flat, batch_only, may_fix)
        raise ExportError(f"torch.export cannot capture the module: {error}") from error


def package(
    flat: Flattened, axes: list[Axis], folder: Path, settings: Mapping[str, Any], may_fix: bool
) -> Saved:
    """With `may_fix`, sizes that the compiler cannot leave free stay as in the example."""
    path = str(folder / "model.pt2")
    program, axes, size_guards = _safe_program(flat, axes, may_fix)
    inductor: Any = importlib.import_module("torch._inductor")
    try:
        metadata = {**settings.get("aot_inductor.metadata", {}), **guards.as_metadata(size_guards)}
        settings = {
            "always_keep_tensor_constants": True,
            **settings,
            "aot_inductor.metadata": metadata,
        }
        with keeping_buffers(flat.module):
            inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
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
        name for name in program.graph_signature.lifted_tensor_constants if "lifted" not in name
    ]
    return Saved(load, axes, flat.identifiers, tensors, {}, prefix, size_guards, kept)
