"""Compares the saved file's answers with the module's, at other sizes, values and weights."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from torchd._errors import ExportError, InvalidArgumentError
from torchd._export.adapter import Flattened, Tensors
from torchd._export.capture import Saved
from torchd._export.sizes import Axis, answer, resized, shapes_of

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 3e-2
_ADVICE = (
    "If the module branches on a size, leave that size out of `dynamic`. If it branches on values, "
    "export torch.jit.script(module). If this is only rounding, raise `tolerance`"
)
_WEIGHTS_ADVICE = (
    "A push would not reach all of it. A weight that is read through .data, .item(), float() or "
    "NumPy is fixed in the code: use the tensor itself, or export torch.jit.script(module)"
)
_MASKED = 9e3  # masks add -1e4, or less


def _is_mask(tensor: torch.Tensor) -> bool:
    is_binary = not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all())
    return is_binary and tensor.ndim > 1 and tensor.numel() > 0 and bool(tensor[..., 0].any())


def _varied(inputs: Tensors, random: torch.Generator, keep_signs: bool) -> Tensors:
    """Other floats, and masks that hide the end of the last row. Other integers stay valid."""
    result = {}
    for name, tensor in inputs.items():
        result[name] = tensor.clone()
        if _is_mask(tensor) and (keep_signs or not tensor.is_floating_point()):
            result[name][-1, ..., (tensor.shape[-1] + 1) // 2 :] = 0
        elif tensor.is_floating_point():
            values = tensor.double() if tensor.double().any() else torch.ones(tensor.shape)
            factors = torch.rand(tensor.shape, generator=random) + 0.5
            result[name] = (values * (factors if keep_signs else -factors)).to(tensor.dtype)
    return result


def _variations(example: Tensors, axes: list[Axis]) -> Iterator[list[Tensors]]:
    """Each variation is a list of inputs. The first that the module accepts is used."""
    random = torch.Generator().manual_seed(0)
    yield [_varied(example, random, keep_signs=True)]
    yield [_varied(example, random, keep_signs=False)]
    changes = [{axis: size} for axis in axes for size in axis.other_sizes()]
    if len(axes) > 1:
        changes.append({axis: [*axis.other_sizes(), axis.size][0] for axis in axes})
    for sizes in changes:
        inputs = resized(example, sizes)
        yield [_varied(inputs, random, keep_signs=True), inputs]


def _error_of(got: torch.Tensor, expected: torch.Tensor) -> float:
    """As a fraction of the largest finite value. Any other difference is infinite."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(got, expected) else math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, expected = got.to(wide), expected.to(wide)
    same = (got == expected) | (got.isnan() & expected.isnan())
    if same.all():
        return 0.0
    # A masked logit is no guide to the others' size, and differs only by its own rounding.
    sizes = expected.abs()
    is_masked = ~(sizes < 1e30) | (expected.real < -_MASKED)
    scale = torch.where(is_masked, 0, sizes).max()
    scales = torch.maximum(sizes, scale)
    error = float(((got - expected).abs() / scales)[~same].max())
    return math.inf if math.isnan(error) else error


def _check(
    run: Callable[[Tensors], Tensors],
    inputs: Tensors,
    expected: Tensors,
    tolerance: float,
    where: str,
    advice: str,
) -> float:
    where = f"{where}, the exported model"
    try:
        got = run({name: tensor.clone() for name, tensor in inputs.items()})
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise ExportError(f"{where} fails: {cause}. {advice}") from error
    if got.keys() != expected.keys():
        raise ExportError(f"{where} gives {list(got)}, and the module {list(expected)}. {advice}")
    largest = 0.0
    for name, wanted in expected.items():
        types = [f"{each.dtype}{list(each.shape)}" for each in (got[name], wanted)]
        if types[0] != types[1]:
            raise ExportError(
                f"{where} gives {name!r} as {types[0]}, and the module as {types[1]}. {advice}"
            )
        largest = max(largest, _error_of(got[name], wanted))
        if largest > tolerance:
            amount = f"by {largest:.2g} of its largest value, past the tolerance of {tolerance:g}"
            raise ExportError(
                f"{where} differs from the module in {name!r}, "
                f"{amount if math.isfinite(largest) else 'and not by rounding'}. {advice}"
            )
    return largest


def _cases(
    flat: Flattened, saved: Saved, extra: list[Tensors]
) -> Iterator[tuple[Tensors, Tensors]]:
    yield flat.example, flat.outputs
    for inputs in extra:
        # A package does not check its inputs in this process.
        if (
            shapes_of(inputs, saved.axes) != shapes_of(flat.example, saved.axes)
            or any(inputs[name].dtype != tensor.dtype for name, tensor in flat.example.items())
            or not all(axis.allows(inputs) for axis in saved.axes)
            or not saved.allows(inputs)
        ):
            raise ExportError(
                f"one of check_inputs is {shapes_of(inputs)}, but the exported model takes "
                f"{shapes_of(flat.example, saved.axes)}, in the example's dtypes"
            )
        try:
            expected = flat.run(inputs)
        except Exception as error:
            raise InvalidArgumentError(f"the module fails on check_inputs: {error}") from error
        yield inputs, expected
    was_finite = _is_finite(flat.outputs)
    for candidates in _variations(flat.example, saved.axes):
        for inputs in candidates:
            outputs = answer(flat, inputs) if saved.allows(inputs) else None
            if outputs is not None and (_is_finite(outputs) or not was_finite):
                yield inputs, outputs
                break


def _is_finite(outputs: Tensors) -> bool:
    return all(bool(t.float().isfinite().all()) for t in outputs.values() if t.is_floating_point())


def _changed(weight: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """Keeps the layout, which a package is compiled for."""
    stored = weight.data[tuple(slice(None if stride else 1) for stride in weight.stride())]
    change = torch.where(torch.rand(stored.shape, generator=random) < 0.5, -0.2, 0.2)
    # A gate often starts at 0. In a buffer, that is likelier to be part of a mask.
    is_gate = isinstance(weight, torch.nn.Parameter) and not stored.any()
    values = change if is_gate else stored * (1 + change)
    return torch.empty_like(stored).copy_(values).expand(weight.shape)


@contextlib.contextmanager
def _other_weights(flat: Flattened) -> Iterator[Tensors]:
    """Gives the module other floats for a while, and yields its state dict with them."""
    random = torch.Generator().manual_seed(0)
    state = flat.module.state_dict(keep_vars=True)
    own = [(tensor, tensor.data) for tensor in dict.fromkeys(state.values())]
    try:
        for tensor, data in own:
            if data.is_floating_point() and data.element_size() > 1:
                tensor.data = _changed(tensor, random)
        flat.module.eval()  # which is when some modules work out their caches
        yield flat.module.state_dict()
    finally:
        for tensor, data in own:
            tensor.data = data
        flat.module.eval()


def compare(
    flat: Flattened, saved: Saved, extra: list[Tensors], tolerance: float | None
) -> tuple[tuple[dict[str, tuple[int, ...]], ...], float]:
    """The shapes that were compared, and the largest error."""
    if tolerance is None:
        tensors = [*flat.module.parameters(), *flat.example.values(), *flat.outputs.values()]
        is_half = any(each.is_floating_point() and each.element_size() < 4 for each in tensors)
        tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    again = flat.run(flat.example)
    if any(
        again[name].shape != first.shape or _error_of(again[name], first) > tolerance
        for name, first in flat.outputs.items()
    ):
        raise ExportError("the module answers the same inputs differently, even in eval mode")
    checked, largest, run = [], 0.0, None
    for inputs, expected in _cases(flat, saved, extra):
        if run is None or flat.writes_to_itself:
            run = saved.load({})
        checked.append(shapes_of(inputs))
        where = f"on inputs of {checked[-1]}"
        largest = max(largest, _check(run, inputs, expected, tolerance, where, _ADVICE))
    with _other_weights(flat) as weights, flat.without_caches():
        outputs = answer(flat, flat.example)
    if weights and outputs is not None and _is_finite(outputs) == _is_finite(flat.outputs):
        run, where = saved.load(weights), "with other weights"
        off = _check(run, flat.example, outputs, tolerance, where, _WEIGHTS_ADVICE)
        largest = max(largest, off)
    return tuple(checked), largest
