"""Runs the formatters and linters. `./run lint` calls it, with the tools on PATH."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def output_of(command: list[str]) -> str:
    return subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=True).stdout


@functools.cache
def digest_of(path: str) -> bytes:
    return hashlib.sha256((BUILD / path).read_bytes()).digest()


def sources_in(file: Path) -> list[Path]:
    """The file itself, or those that a unity build has joined in it. Each is checked alone."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]


class Tidy:
    """clang-tidy, skipped for a file that has passed with the same flags, config and includes."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        cache.mkdir(parents=True, exist_ok=True)
        database = json.loads((BUILD / "compile_commands.json").read_text())
        self.commands = {
            source: shlex.split(entry["command"])
            for entry in database
            for source in sources_in(Path(entry["file"]))
        }
        self.setup = output_of(["clang-tidy", "--version"]) + (ROOT / ".clang-tidy").read_text()

    def key(self, flags: list[str], file: Path) -> str:
        rule = output_of([*flags, "-M", str(file)]).replace("\\\n", " ")
        key = hashlib.sha256((self.setup + " ".join(flags)).replace(str(ROOT), "").encode())
        for included in shlex.split(rule)[1:]:
            key.update(digest_of(included))
        return key.hexdigest()

    def check(self, file: Path) -> bool:
        if file not in self.commands:
            print(f"{file} is in no CMake target")
            return False
        flags = self.commands[file][: self.commands[file].index("-o")]
        try:
            passed = self.cache / self.key(flags, file)
        except subprocess.CalledProcessError as error:
            print(error.stderr)
            return False
        if passed.exists():
            return True
        # Clang must read the standard library that the build's own compiler uses.
        prefix = Path(flags[0]).parent.parent
        toolchain = [
            "--target=x86_64-conda-linux-gnu",
            f"--gcc-toolchain={prefix}",
            f"--sysroot={prefix}/x86_64-conda-linux-gnu/sysroot",
            f"-isystem{prefix}/include",
        ]
        command = ["clang-tidy", "--quiet", str(file), "--", *flags[1:], *toolchain]
        result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
        print(f"clang-tidy {file.relative_to(ROOT)}", flush=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
            return False
        passed.touch()
        return True

    def check_all(self, files: list[Path]) -> bool:
        print(f"clang-tidy: {len(files)} files; listing those that are not cached", flush=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return False not in list(pool.map(self.check, files))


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
            Tidy(arguments.cache).check_all([file for file in cpp if file.suffix == ".cc"]),
        ]
    print("lint passed" if all(results) else "lint failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
