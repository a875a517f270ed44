"""`torchd.export`. The other modules here import torch, and so wait for the first call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from torchd._errors import ExportError, InvalidArgumentError
from torchd._options import PathLike
from torchd._tensors import has_torch


@dataclass(frozen=True)
class Exported:
    """What `export` wrote, and how it was checked."""

    folder: Path
    inputs: dict[str, tuple[int, ...]]
    """The shapes that the model takes, where -1 is a size that may vary."""
    outputs: tuple[str, ...]
    checked: tuple[dict[str, tuple[int, ...]], ...] = field(repr=False)
    """The inputs' shapes in each comparison with the module."""
    largest_error: float
    """Over all the comparisons, as a fraction of the output's largest value."""
    limits: tuple[str, ...] = ()
    """The bounds on the sizes that may vary, such as "input_ids.size(1) <= 512"."""


def export(
    module: Any,
    example_inputs: Any,
    folder: PathLike,
    *,
    format: Literal["program", "torchscript", "aotinductor"] | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    check_inputs: Sequence[Any] = (),
    tolerance: float | None = None,
    config: Mapping[str, Any] | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Writes a model folder for a `torch.nn.Module`, if the result answers as the module does.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments. Arguments
    that are not tensors are fixed in the code. The folder takes pushes of `module.state_dict()`.

    `dynamic` names the sizes that may vary, as in `{"x": {0: "batch"}}`; those with one name vary
    together. By default they are all that the module lets vary. The saved file is compared with the
    module at several such sizes, with other weights, and on each of `check_inputs`. An output may
    be off by `tolerance` times its largest value: by default 1e-4, or 3e-2 with half precision.

    The default `format` is a program, or TorchScript for a module with a recurrent layer or a
    scripted part. `config` has more keys for torchd.yaml. A folder that is not empty needs
    `overwrite`.
    """
    known = ("program", "torchscript", "aotinductor")
    if format is not None and format not in known:
        raise InvalidArgumentError(f"format is {format!r}; expected one of {known}")
    if inductor_configs and format != "aotinductor":
        raise InvalidArgumentError('inductor_configs needs format="aotinductor"')
    if not has_torch():
        raise ExportError("export needs torch, which is not installed")
    import torch

    from torchd._export import adapter, capture, model_folder, sizes, verify

    target = Path(folder)
    with (
        model_folder.staged(target, overwrite, config or {}) as staging,
        adapter.evaluating(module),
        torch.no_grad(),
    ):
        flat = adapter.Flattened(module, example_inputs)
        extra = [flat.inputs_like_example(inputs) for inputs in check_inputs]
        axes = sizes.discover(flat) if dynamic is None else sizes.declared(flat, dynamic)
        # torch.export fixes a recurrent layer's length, and cannot read TorchScript.
        needs_trace = (torch.nn.RNNBase, torch.jit.ScriptModule)
        if format is None and any(isinstance(part, needs_trace) for part in flat.module.modules()):
            format = "torchscript"
        if format == "torchscript":
            saved = capture.torchscript(flat, axes, staging)
        elif format != "aotinductor":
            saved = capture.program(flat, axes, staging, dynamic is None)
        else:
            settings = inductor_configs or {}
            saved = capture.package(flat, axes, staging, settings, dynamic is None)
        try:
            checked, error = verify.compare(flat, saved, extra, tolerance)
        except ExportError:
            # A trace may have fixed a size that the module lets vary, such as an image's.
            batch_only = [axis for axis in saved.axes if axis.is_batch]
            if dynamic is not None or extra or batch_only == saved.axes:
                raise
            saved = replace(saved, axes=batch_only)
            checked, error = verify.compare(flat, saved, extra, tolerance)
        shapes = sizes.shapes_of(flat.example, saved.axes)
        model_folder.fill(staging, flat, saved, shapes, config or {})
    return Exported(
        target, shapes, tuple(flat.outputs), checked, error, sizes.limits_of(saved.axes)
    )
