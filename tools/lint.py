"""Runs the formatters and linters. `./run lint` calls it, with the tools on PATH."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from tidy import Tidy

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/release"
FOLDERS = ["client", "core", "deploy", "flags", "proto", "server", "tests", "tools"]
FOLDERS += [".ci", ".github", "run"]


def files_under(paths: list[Path]) -> list[Path]:
    found = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path])]
    return sorted(
        file for file in found if file.is_file() and not file.is_relative_to(BUILD.parent)
    )


def check(command: list[str], files: list[Path]) -> bool:
    if not files:
        return True
    print(f"{' '.join(command)}: {len(files)} files", flush=True)
    return subprocess.run([*command, *files], cwd=ROOT, check=False).returncode == 0


def check_protos(files: list[Path]) -> bool:
    """Against the last release's, and as a whole."""
    command = ["buf", "breaking", "--against", "tests/released/api.binpb"]
    return all(file.suffix != ".proto" for file in files) or check(command, [ROOT / "proto"])


def check_layers(files: list[Path]) -> bool:
    """A folder of core/ or server/ may include only the folders that CMake lists before it."""
    layers = [
        f"{top}/{name}/"
        for top in ("core", "server")
        for name in re.findall(r"^torchd_folder\((\w+)", read(top, "CMakeLists.txt"), re.M)
    ]

    def layer_of(path: str) -> int:
        return next((i for i, layer in enumerate(layers) if path.startswith(layer)), len(layers))

    passed = True
    for path in (str(file.relative_to(ROOT)) for file in files):
        for included in re.findall(r'^#include "((?:core|server)/.*)"', read(path), re.M):
            if layer_of(included) > layer_of(path):
                print(f"{path} includes {included}, which is in a later layer")
                passed = False
    return passed


def read(*path: str) -> str:
    return ROOT.joinpath(*path).read_text()


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run lint", description=__doc__)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--fix", action="store_true", help="only reformat, in place")
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT / name for name in FOLDERS])
    arguments = parser.parse_args()
    for path in arguments.paths:
        if not path.exists():
            parser.error(f"there is no {path}")

    files = files_under([path.resolve() for path in arguments.paths])
    cpp = [file for file in files if file.suffix in (".cc", ".h")]
    python = [file for file in files if file.suffix == ".py"]
    shell = [file for file in files if file.suffix == ".sh" or file.name == "run"]
    if arguments.fix:
        results = [
            check(["clang-format", "-i"], cpp),
            check(["ruff", "format"], python),
            check(["ruff", "check", "--fix"], python),
        ]
    else:
        results = [
            check(["clang-format", "--dry-run", "--Werror"], cpp),
            check(["ruff", "format", "--check"], python),
            check(["ruff", "check"], python),
            check(["mypy"], [file for file in python if not file.is_relative_to(ROOT / "tests")]),
            check(["shellcheck", "--external-sources"], shell),
            check(["actionlint"], [file for file in files if file.parent.name == "workflows"]),
            check_protos(files),
            check_layers(cpp),
            Tidy(ROOT, BUILD, arguments.cache).check([f for f in cpp if f.suffix == ".cc"]),
        ]
    print("lint passed" if all(results) else "lint failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
