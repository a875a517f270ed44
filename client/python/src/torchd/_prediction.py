"""One Predict request, and its answer."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchd import _framing, _tensors, _values
from torchd._connection import Connection
from torchd._errors import InvalidArgumentError
from torchd._options import Version, as_list, choice_of
from torchd._schema import Message, message

_OPTIONS = (
    "version",
    "method",
    "outputs",
    "routing_key",
    "priority",
    "kinds",
    "framework",
    "request_id",
    "timeout",
)
_MAX_MESSAGE = 2**31 - 2**20
_MAX_INPUTS = 4096  # the daemon's limit
# The lists of `tag` and `tokenize`, by a tensor that comes with them.
_TASK_LISTS = {"row": ("label", "word"), "ids": ("token",)}


class Prediction(Mapping[str, Any]):
    """A model's outputs, by name, and the version that gave them.

    A list's members have names such as "label.0", and the list's own name gives them all.
    """

    def __init__(
        self,
        model: str,
        version: int,
        outputs: dict[str, Any],
        kinds: dict[str, str],
        asked: Sequence[str] = (),
    ) -> None:
        self.model = model
        self.version = version
        self.kinds = kinds
        """By name, for the outputs that have a kind."""
        self._outputs = outputs
        # An empty list is not sent, so these names stand for one if they have no members.
        self._lists = {*asked}
        for neighbour, lists in _TASK_LISTS.items():
            if not asked and {neighbour, "truncated"} <= outputs.keys():
                self._lists.update(lists)

    def __getitem__(self, name: str) -> Any:
        if name in self._outputs:
            return self._outputs[name]
        if name not in self:
            raise KeyError(f"there is no output {name!r}; the outputs are {list(self)}")
        names = (f"{name}.{index}" for index in itertools.count())
        members = itertools.takewhile(self._outputs.__contains__, names)
        return [self._outputs[each] for each in members]

    def __contains__(self, name: object) -> bool:
        if name in self._outputs or f"{name}.0" in self._outputs:
            return True
        return name in self._lists and not any(x.startswith(f"{name}.") for x in self._outputs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Prediction({self.model!r}, version={self.version}, outputs={self._outputs!r})"


def _is_list_of_numbers(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], int | float) or _is_list_of_numbers(value[0])


def _serialize(request: Message, leaves: list[tuple[str, Any]], kinds: dict[str, str]) -> bytes:
    """`request`, with `leaves` as its inputs."""
    parts: list[_framing.Buffer] = []
    seen, size = set(), 0
    for name, value in leaves:
        if name in seen:
            raise InvalidArgumentError(f"input {name!r} is given twice")
        seen.add(name)
        is_tensor = _tensors.is_tensor(value)
        if is_tensor:
            _tensors.type_of(value, f"input {name!r}")
            size += _tensors.byte_size(value)
        if size > _MAX_MESSAGE:
            raise InvalidArgumentError(f"input {name!r} takes the request past gRPC's 2 GiB")
        target = request.inputs.add()
        data = _values.encode(target, name, value, _framing.LARGE)
        if is_tensor and name in kinds:
            target.tensor.MergeFrom(message("Tensor", kind=kinds.pop(name)))
        if data is not None:
            parts += _framing.flush(request, data)
    if kinds:
        raise InvalidArgumentError(f"kinds names {list(kinds)}, which are no tensor inputs")
    return b"".join([*parts, request.SerializeToString()])


class Question:
    """A request, which has its own copy of the inputs, and the way to read its answer."""

    def __init__(
        self,
        connection: Connection,
        model: str,
        inputs: Mapping[str, Any] | None,
        named: Mapping[str, Any],
        *,
        version: Version | None,
        method: str | None,
        outputs: str | Sequence[str],
        routing_key: str | None,
        priority: int,
        kinds: Mapping[str, str] | None,
        framework: _tensors.Framework | None,
        request_id: str | None,
        timeout: float | None,
    ) -> None:
        options = (
            version,
            method,
            outputs,
            routing_key,
            priority,
            kinds,
            framework,
            request_id,
            timeout,
        )
        for option, value in zip(_OPTIONS, options, strict=True):
            if value is not None and _tensors.is_tensor(value):
                raise InvalidArgumentError(
                    f"{option} is an option; pass an input of that name in a dict, after the model"
                )
        _tensors.check_framework(framework)
        self.deadline = connection.deadline(timeout)
        inputs = {} if inputs is None else inputs
        if not isinstance(inputs, Mapping):
            raise InvalidArgumentError(
                f"inputs go by name, as in x=..., or in a dict; got a bare {type(inputs).__name__}"
            )
        self._asked = as_list(outputs)
        head = message(
            "PredictRequest",
            model=model,
            method=method,
            outputs=self._asked,
            routing_key=routing_key,
            priority=priority,
            request_id=request_id,
            **choice_of(version),
        )
        leaves = [*_values.flatten(inputs), *_values.flatten(named)]
        self.request = _serialize(head, leaves, dict(kinds or {}))
        self._input_count = len(leaves)
        uses_torch = any(_tensors.is_torch(value) for _, value in leaves)
        self._framework: _tensors.Framework = framework or ("torch" if uses_torch else "numpy")
        self._lists = [name for name, v in {**inputs, **named}.items() if _is_list_of_numbers(v)]

    def read(self, response: _framing.Response) -> Prediction:
        del self.request  # the outputs can then reuse its memory
        reply = response.message
        outputs = {
            value.name: _values.decode(value, response.data.get(index), self._framework)
            for index, value in enumerate(reply.outputs)
        }
        kinds = {value.name: value.tensor.kind for value in reply.outputs if value.tensor.kind}
        return Prediction(reply.model, reply.version, outputs, kinds, self._asked)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds to a refusal what only the client knows."""
        try:
            yield
        except InvalidArgumentError as error:
            for name in self._lists:
                if f"no input '{name}." in str(error) or self._input_count > _MAX_INPUTS:
                    raise InvalidArgumentError(
                        f"{error}; a list goes as its members, so for a tensor pass "
                        f"numpy.asarray({name}, dtype)"
                    ) from None
            raise
