"""Which files a path stands for. The rules are the daemon's and torchctl's."""

import fnmatch
import json
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchd._errors import InvalidArgumentError

MODULE_NAMES = ("model.pt", "model.pt2", "config.json")
_CHECKPOINT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "weights.pt",
    "weights.pth",
)
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_NO_CHECKPOINTS = (
    "*-0*-of-0*",
    "optimizer*",
    "rng_state*",
    "scaler*",
    "scheduler*",
    "training_args*",
)
_DESCRIBING_NAMES = (
    "config.json",
    "modules.json",
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
    "config_sentence_transformers.json",
    "adapter_config.json",
)
_MAX_INDEX_SIZE = 100_000_000
_MAX_DEPTH = 4


def checked_name(name: str) -> str:
    """Refuses a name that could lead out of its folder."""
    parts = name.replace("\\", "/").split("/")
    if not name.isprintable() or "" in parts or ".." in parts or Path(name).drive:
        raise InvalidArgumentError(
            f"the file name {name!r} must be printable and relative, without '..'"
        )
    return posixpath.normpath(name)


def _shards_of(path: Path) -> list[str]:
    """Empty unless it is an index. Saying what is wrong with other files is left to the daemon."""
    if not path.is_file() or path.stat().st_size > _MAX_INDEX_SIZE:
        return []
    with path.open("rb") as file:
        start = file.read(4096)
        if not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") or b"\0" in start:
            return []
        try:
            shards = set(json.loads(start + file.read())["weight_map"].values())
        except (ValueError, KeyError, AttributeError, TypeError):
            return []
    return sorted({checked_name(shard) for shard in shards if isinstance(shard, str)})


def _with_shards(path: Path) -> dict[str, Path]:
    return {name: path.parent / name for name in [path.name, *_shards_of(path)]}


def _json_in(path: Path) -> Any:
    """None if it cannot be read. Saying why is left to the daemon."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def owner_of(path: Path) -> Path:
    """A checkpoint under one of the usual names belongs to the folder that it is in."""
    return path.parent if path.name in _CHECKPOINT_NAMES and not path.is_dir() else path


def describing_files(folder: Path) -> dict[str, Path]:
    """The files that say how a folder's weights are to be run; none if it is no folder."""
    names = list(_DESCRIBING_NAMES)
    steps = _json_in(folder / "modules.json")
    for step in steps if isinstance(steps, list) else ():
        if isinstance(step, dict) and isinstance(step.get("path"), str):
            names.append(checked_name(posixpath.join(step["path"], "config.json")))
    return {name: folder / name for name in names if (folder / name).is_file()}


def _is_named_like_checkpoint(name: str) -> bool:
    return name.endswith((".index.json", *_CHECKPOINT_SUFFIXES)) and not any(
        fnmatch.fnmatchcase(name, pattern) for pattern in _NO_CHECKPOINTS
    )


def newer_checkpoints_beside(used: Path) -> list[str]:
    return sorted(
        file.name
        for file in used.parent.iterdir()
        if _is_named_like_checkpoint(file.name)
        and not file.name.startswith(".")
        and file.name != "model.pt"
        and file.exists()
        and file.stat().st_mtime_ns > used.stat().st_mtime_ns
    )


def _usual_checkpoint(folder: Path) -> Path | None:
    config = _json_in(folder / "config.json")
    if isinstance(config, dict) and isinstance(config.get("transformers_weights"), str):
        return folder / checked_name(config["transformers_weights"])
    found = next((folder / n for n in _CHECKPOINT_NAMES if os.path.lexists(folder / n)), None)
    if found is None:
        return None
    # A saver that goes from one file to shards leaves that file behind.
    index = folder / f"{found.name}.index.json"
    is_newer = index.exists() and index.stat().st_mtime_ns > found.stat().st_mtime_ns
    shards = _shards_of(index) if is_newer else []
    return index if shards and all((folder / shard).exists() for shard in shards) else found


def checkpoint_files(path: Path) -> dict[str, Path]:
    """A checkpoint's files, by their names in an upload."""
    found = _usual_checkpoint(path) if path.is_dir() else path
    if found is not None:
        return _with_shards(found)
    names = sorted(filter(_is_named_like_checkpoint, (entry.name for entry in path.iterdir())))
    candidates = [name for name in names if name.endswith(".index.json")] or names
    if len(candidates) != 1:
        raise InvalidArgumentError(
            f"{str(path)!r} has no model.safetensors, pytorch_model.bin or shard index; name the "
            f"checkpoint's file{f', such as one of {candidates}' if candidates else ''}"
        )
    return _with_shards(path / candidates[0])


def _names_under(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        relative = Path(parent).relative_to(folder)
        if len(relative.parts) >= _MAX_DEPTH:
            folders.clear()
        yield from ((relative / name).as_posix() for name in sorted(files))


def _with_mentioned(folder: Path, name: str) -> list[str]:
    """The file if it is there, and those that its text mentions. Only the daemon parses it."""
    if not os.path.lexists(folder / name):
        return []
    text = (folder / name).read_text("utf-8", "replace")

    def is_mentioned(other: str) -> bool:
        return other.lower().endswith((".npy", ".json")) and other in text

    return [name, *filter(is_mentioned, _names_under(folder))]


def model_files(path: Path) -> dict[str, Path]:
    """A model folder's files, or a lone module, by their names in an upload."""
    if not path.is_dir() and (path.name not in MODULE_NAMES or not path.exists()):
        return {"model.pt2" if path.suffix == ".pt2" else "model.pt": path}
    folder = path if path.is_dir() else path.parent
    names: list[str] = [name for name in MODULE_NAMES if os.path.lexists(folder / name)]
    if not names:
        raise InvalidArgumentError(
            f"there is no model.pt, model.pt2 or config.json in {str(path)!r}"
        )
    names += describing_files(folder)
    names += _with_mentioned(folder, "torchd.yaml") or _with_mentioned(folder, "torchd.yml")
    weights = _usual_checkpoint(folder)
    if weights is not None:
        names += [weights.relative_to(folder).as_posix(), *_shards_of(weights)]
    return {name: folder / name for name in names}
