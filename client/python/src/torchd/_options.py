"""The arguments that several calls share."""

import contextlib
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from torchd._errors import InvalidArgumentError

Version: TypeAlias = int | str  # a number, or a label
PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[int, int], object]  # bytes done, and bytes in all


class ChangeOptions(TypedDict, total=False):
    message: str
    if_current: int | None
    request_id: str | None
    timeout: float | None


class PushOptions(ChangeOptions, total=False):
    stage: bool
    dry_run: bool
    automatic: bool
    labels: str | Sequence[str]
    partial: bool
    base: Version | None
    key: str
    ignore: str | Sequence[str]
    allow_narrowing: bool
    allow_non_finite: bool
    allow_sparse: bool
    whole: bool
    progress: Progress | None


def check_options(options: Mapping[str, Any], allowed: Any) -> None:
    for name in sorted(options.keys() - allowed.__optional_keys__):
        known = ", ".join(sorted(allowed.__optional_keys__))
        raise TypeError(f"unexpected keyword argument {name!r}; the options are {known}")


def as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def choice_of(version: Version | None) -> dict[str, Any]:
    """The `version` or `label` field of a request. No label is a number, so "2" is version 2."""
    if version is None:
        return {}
    if isinstance(version, str) and version:
        return {"version": int(version)} if version.isdecimal() else {"label": version}
    if not isinstance(version, bool | str) and getattr(version, "ndim", 0) == 0:
        with contextlib.suppress(TypeError):
            return {"version": operator.index(version)}
    raise InvalidArgumentError(f"version is {version!r:.80}; expected a number or a label")
