"""The torchd-export command."""

import argparse
import contextlib
import functools
import importlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchd._errors import Error, ExportError
from torchd._export import Exported, export
from torchd._tensors import has_torch

if TYPE_CHECKING:
    from torchd._export.hub_models import Loaded

# The tokenizer, the preprocessing, and sentence-transformers' steps.
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
_NOT_COPIED = ("*.index.json", "trainer_state.json", "sample-*.json")
# Those of an earlier model in the same folder would be taken for the new model's.
_REPLACED = (
    "modules.json",
    "*sentence_*.json",
    "tokenizer*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "*processor*.json",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchd-export",
        description="Exports a transformers, sentence-transformers or timm model for torchd.",
    )
    parser.add_argument("source", metavar="HUB_ID_OR_FOLDER")
    parser.add_argument("out", metavar="OUT_FOLDER", type=Path)
    parser.add_argument(
        "--class",
        dest="class_name",
        metavar="NAME",
        help="a class of transformers, such as AutoModel; by default the one in config.json",
    )
    parser.add_argument(
        "--encoder", action="store_true", help="export only the encoder of an encoder-decoder model"
    )
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run the Python code that comes with the model",
    )
    parser.add_argument("--overwrite", action="store_true", help="allow a folder that is not empty")
    return parser


def _small_files_of(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    hub: Any = importlib.import_module("huggingface_hub")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=list(_SMALL_FILES)))
    except Exception as error:
        raise ExportError(
            f"{source!r} is no folder, and the hub does not give it: {error}"
        ) from error


def _copy_small_files(source: Path, target: Path, with_steps: bool) -> None:
    """Keeps any file that the export has written."""
    steps = [step for step in source.glob("[0-9]*_*") if with_steps and step.is_dir()]
    for folder in (source, *steps):
        for file in (file for pattern in _SMALL_FILES for file in folder.glob(pattern)):
            copy = target / file.relative_to(source)
            is_step_list = file.name in ("modules.json", "config_sentence_transformers.json")
            if (
                copy.exists()
                or any(map(file.match, _NOT_COPIED))
                or (is_step_list and not with_steps)
            ):
                continue
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _save_tokenizer(folder: Path, trusts: bool) -> None:
    """The daemon reads tokenizer.json, and knows only some of the classes that would change it."""
    settings = folder / "tokenizer_config.json"
    if not settings.exists() or json.loads(settings.read_bytes()).get("backend") == "tokenizers":
        return
    transformers: Any = importlib.import_module("transformers")
    with contextlib.suppress(Exception):  # the daemon then says what is wrong with the files
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
        tokenizer.save_pretrained(folder)


def _with_most_free_sizes(loaded: "Loaded", folder: Path) -> Exported:
    rules = {key: rules for key, rules in loaded.checkpoint.items() if rules}
    rows = {name: {0: sizes[0]} for name, sizes in loaded.dynamic.items()}
    attempt = functools.partial(
        export,
        loaded.module,
        loaded.example,
        folder,
        config={"checkpoint": rules} if rules else {},
        overwrite=True,
    )
    try:
        return attempt(dynamic=loaded.dynamic)
    except ExportError as error:
        with contextlib.suppress(Error):
            exported = attempt(dynamic=rows)
            print(f"Only the batch size can vary, because {str(error).splitlines()[0]}")
            return exported
        raise


def _export(given: argparse.Namespace) -> Exported:
    if not has_torch():
        raise ExportError("it needs torch, which is not installed")
    from torchd._export import hub_models, model_folder

    if Path(given.source).resolve() == given.out.resolve():
        raise ExportError("OUT_FOLDER is the model's own folder; name another")
    with model_folder.staged(given.out, given.overwrite, {}, _REPLACED) as staging:
        folder = _small_files_of(given.source)
        loaded = hub_models.load(
            given.source, folder, given.class_name, given.encoder, given.trust_remote_code
        )
        exported = _with_most_free_sizes(loaded, staging)
        _copy_small_files(folder, staging, with_steps="sentence_embedding" in exported.outputs)
        _save_tokenizer(staging, given.trust_remote_code)
    return exported


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        exported = _export(given)
    except Exception as error:  # the libraries raise many kinds for a bad folder
        print(
            f"torchd-export: {str(error).replace('overwrite=True', '--overwrite')}", file=sys.stderr
        )
        return 1
    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in exported.inputs.items())
    print(f"Wrote {given.out}\n  inputs:  {inputs}\n  outputs: {', '.join(exported.outputs)}")
    if exported.limits:
        print(f"  limits:  {', '.join(exported.limits)}")
    print(f"  checked: {len(exported.checked)} inputs, largest error {exported.largest_error:.1e}")
    return 0
