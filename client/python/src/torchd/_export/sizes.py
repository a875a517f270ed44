"""Which of the inputs' sizes may vary, and inputs of other sizes."""

import dataclasses
from collections.abc import Iterable, Mapping

import torch

from torchd._errors import InvalidArgumentError
from torchd._export.adapter import Flattened, Tensors


@dataclasses.dataclass(frozen=True)
class Axis:
    """Dimensions that always have the same size."""

    places: tuple[tuple[str, int], ...]  # each an input and a dimension
    size: int  # in the example
    least: int = 1
    most: int | None = None

    @property
    def is_batch(self) -> bool:
        return all(dimension == 0 for _, dimension in self.places)

    def other_sizes(self) -> list[int]:
        size = self.size
        near = [size + 1, 2 * size, 2 * size + 3, size - 1, size // 2, 2, 1]
        fitting = (n for n in near if self.least <= n <= (self.most or n) and n != size)
        return list(dict.fromkeys(fitting))

    def allows(self, inputs: Tensors) -> bool:
        first, *others = (inputs[name].shape[dimension] for name, dimension in self.places)
        return self.least <= first <= (self.most or first) and all(n == first for n in others)


def resized(inputs: Tensors, sizes: Mapping[Axis, int]) -> Tensors:
    """Cuts or repeats the values, so that indices and masks stay valid."""
    result = dict(inputs)
    for axis, size in sizes.items():
        for name, dimension in axis.places:
            places = torch.arange(size) % result[name].shape[dimension]
            result[name] = result[name].index_select(dimension, places)
    return result


def answer(flat: Flattened, inputs: Tensors) -> Tensors | None:
    """None if the module itself does not take these inputs."""
    try:
        return flat.run(inputs)
    except Exception:
        return None


def _can_vary(flat: Flattened, axis: Axis) -> bool:
    # A size of 1 may only be broadcast, which shows nothing.
    others = (size for size in axis.other_sizes() if size > 1)
    return any(answer(flat, resized(flat.example, {axis: size})) is not None for size in others)


def discover(flat: Flattened) -> list[Axis]:
    """Tries each dimension with those of its place and size, then those of its size, then alone."""
    free = {
        (name, dimension): size
        for name, tensor in flat.example.items()
        for dimension, size in enumerate(tensor.shape)
        if size > 1 or (size == 1 and dimension == 0)
    }
    axes: list[Axis] = []
    refused: set[Axis] = set()
    for name, dimension in sorted(free, key=lambda place: place[1]):
        if (size := free.get((name, dimension))) is None:
            continue
        same_size = tuple(place for place in free if free[place] == size)
        same_place = tuple(place for place in same_size if place[1] == dimension)
        for axis in (Axis(each, size) for each in (same_place, same_size, ((name, dimension),))):
            if axis not in refused and _can_vary(flat, axis):
                axes.append(axis)
                free = {place: n for place, n in free.items() if place not in axis.places}
                break
            refused.add(axis)
    return axes


def declared(flat: Flattened, dynamic: Mapping[str, Mapping[int, str]]) -> list[Axis]:
    places: dict[str, list[tuple[str, int]]] = {}
    for name, dimensions in dynamic.items():
        if name not in flat.example or not isinstance(dimensions, Mapping):
            raise InvalidArgumentError(
                f"dynamic has {name!r}: {dimensions!r}; expected such as {{0: 'batch'}} for some "
                f"of the inputs {list(flat.example)}"
            )
        rank = flat.example[name].ndim
        for dimension, label in dimensions.items():
            if dimension not in range(-rank, rank):
                raise InvalidArgumentError(f"input {name!r} has no dimension {dimension!r}")
            places.setdefault(label, []).append((name, dimension % rank))
    axes = []
    for label, its_places in places.items():
        sizes = {flat.example[name].shape[dimension] for name, dimension in its_places}
        if len(sizes) > 1 or 0 in sizes:
            raise InvalidArgumentError(
                f"{label!r} is {sorted(sizes)} in the example; expected one size, above 0"
            )
        axes.append(Axis(tuple(its_places), sizes.pop()))
        if not _can_vary(flat, axes[-1]):
            raise InvalidArgumentError(f"the module fails on each other size of {label!r} tried")
    return axes


def shapes_of(inputs: Tensors, axes: Iterable[Axis] = ()) -> dict[str, tuple[int, ...]]:
    """The inputs' shapes, with -1 for each size that may vary."""
    places = {place for axis in axes for place in axis.places}
    return {
        name: tuple(-1 if (name, i) in places else size for i, size in enumerate(tensor.shape))
        for name, tensor in inputs.items()
    }


def limits_of(axes: Iterable[Axis]) -> tuple[str, ...]:
    limits = []
    for axis in axes:
        size = "{}.size({})".format(*axis.places[0])
        limits += [f"{size} >= {axis.least}"] if axis.least > 1 else []
        limits += [f"{size} <= {axis.most}"] if axis.most else []
    return tuple(limits)
