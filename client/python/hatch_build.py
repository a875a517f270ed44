"""Compiles the protos into the package when it is built."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileSchema(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "PKG-INFO").exists():  # an sdist, which has the result
            return
        protos = root.parent.parent / "proto"
        if not protos.is_dir():
            raise FileNotFoundError(f"there is no {protos}; build from a whole checkout")
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", "--include_imports"]
        command += [f"--descriptor_set_out={root / 'src/torchd/_schema.binpb'}"]
        subprocess.run([*command, "torchd/v1/admin.proto", "torchd/v1/inference.proto"], check=True)
