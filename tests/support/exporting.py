"""Writes a model folder for each kind of module."""

import io
import json
import os
import textwrap

import safetensors.torch
import torch

from tests.support.modules import save_model
from tests.support.paths import BIN
from tests.support.toolchain import compiler

MODULE_KINDS = ["program", "torchscript", "eager", "aotinductor"]
EAGER_LIBRARY = BIN / "libtest_modules.so"
_packages = {}


def inductor_settings(**settings):
    """Compiles quickly: the kernels are optimised as usual, but not the code that calls them."""
    if torch.__version__ >= "2.14":
        settings = {"aot_inductor.enable_line_tables": False, **settings}
    return {
        "cpp.cxx": (compiler(), "g++"),  # the second, if the programs were built on another machine
        "cpp.threads": os.cpu_count(),  # or else the tests' one thread would make kernels serial
        "cpp.vec_isa_ok": True,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        **settings,
    }


def compile_package(
    module, arguments=(), keywords=None, dynamic_shapes=None, defer_guards=False, **settings
):
    """The bytes of a model.pt2. Takes some seconds."""
    program = torch.export.export(
        module.eval(),
        arguments,
        keywords,
        dynamic_shapes=dynamic_shapes,
        prefer_deferred_runtime_asserts_over_guards=defer_guards,
    )
    file = io.BytesIO()
    settings = inductor_settings(**settings)
    torch._inductor.aoti_compile_and_package(program, package_path=file, inductor_configs=settings)
    return file.getvalue()


def program_bytes(module, arguments=(), keywords=None, dynamic_shapes=None, decompose=False, **how):
    """What plain torch.export.save writes."""
    program = torch.export.export(module, arguments, keywords, dynamic_shapes=dynamic_shapes, **how)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions() if decompose else program, file)
    return file.getvalue()


def save_folder(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if name.endswith(".safetensors"):
            content = safetensors.torch.save(
                {k: v.contiguous().clone() for k, v in content.items()}
            )
        elif not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        (folder / name).write_bytes(content)
    return folder


def save_as(kind, folder, cls, config="", device="cpu"):
    """`cls` takes rows of four, and has a twin in tests/support/plugins/modules.cc."""
    if device != "cpu":
        config = f"device: {device}\n{textwrap.dedent(config)}"
    if kind == "torchscript":
        return save_model(folder, cls(), config)
    if kind == "program":
        rows = {"x": {0: torch.export.Dim("rows")}}
        files = {"model.pt2": program_bytes(cls().eval(), (torch.ones(2, 4),), None, rows)}
    elif kind == "eager":
        files = {
            "config.json": {"architecture": cls.__name__},
            "model.safetensors": cls().state_dict(),
        }
    else:
        if (cls, device) not in _packages:
            _packages[cls, device] = compile_package(
                cls().to(device),
                keywords={"x": torch.ones(2, 4, device=device)},
                dynamic_shapes={"x": {0: torch.export.Dim("rows")}},
                always_keep_tensor_constants=True,
            )
        files = {"model.pt2": _packages[cls, device]}
    return save_folder(folder, {**files, "torchd.yaml": config})
