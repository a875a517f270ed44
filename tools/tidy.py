"""Runs clang-tidy on sources in the groups that the unity build compiles together.

Most of clang-tidy's time goes to the libraries' headers, which a group reads only once.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# A macro makes clang-tidy forget the includes so far, so the next file's are not duplicates.
SEPARATOR = "#undef TORCHD_NEXT_FILE\n"


@functools.cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


@dataclass
class Group:
    flags: list[str]  # starts with the compiler
    sources: list[Path]

    def text(self) -> str:
        """The sources as one file. Some checks would skip a source that was only included."""
        return "".join(source.read_text() + SEPARATOR for source in self.sources)

    def place_of(self, line: int) -> str:
        """Where a line of text() comes from."""
        for source in self.sources:
            length = source.read_text().count("\n") + 1
            if line <= length:
                break
            line -= length
        return f"{source}:{line}"


class Tidy:
    """Skips a group that has passed before with the same flags, config and includes."""

    def __init__(self, root: Path, build: Path, cache: Path) -> None:
        self.root, self.build, self.cache = root, build, cache
        cache.mkdir(parents=True, exist_ok=True)
        self.setup = self.run(["clang-tidy", "--version"]).stdout
        self.setup += (root / ".clang-tidy").read_text()

    def run(self, command: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, cwd=self.build, capture_output=True, text=True, check=False)

    def groups_of(self, wanted: set[Path]) -> list[Group]:
        """Takes the files that are in some target out of `wanted`."""
        groups = []
        for entry in json.loads((self.build / "compile_commands.json").read_text()):
            file, command = Path(entry["file"]), shlex.split(entry["command"])
            sources = [file]
            if file.parent.name == "Unity":
                sources = [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]
            if sources := [source for source in sources if source in wanted]:
                wanted -= set(sources)
                groups.append(Group(command[: command.index("-o")], sources))
        return groups

    def key(self, group: Group, file: Path) -> str:
        rule = self.run([*group.flags, "-M", str(file)]).stdout.replace("\\\n", " ")
        settings = (self.setup + " ".join(group.flags)).replace(str(self.root), "")
        key = hashlib.sha256(settings.encode() + digest_of(file))
        for included in shlex.split(rule)[1:]:
            key.update(digest_of(self.build / included))
        return key.hexdigest()

    def check_group(self, group: Group) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "group.cc")
            file.write_text(group.text())
            passed = self.cache / self.key(group, file)
            if passed.exists():
                return True
            # Clang must read the standard library that the build's own compiler uses.
            prefix = Path(group.flags[0]).parent.parent
            toolchain = [
                "--target=x86_64-conda-linux-gnu",
                f"--gcc-toolchain={prefix}",
                f"--sysroot={prefix}/x86_64-conda-linux-gnu/sysroot",
                f"-isystem{prefix}/include",
            ]
            tidy = ["clang-tidy", "--quiet", f"--config-file={self.root}/.clang-tidy", str(file)]
            result = self.run([*tidy, "--", *group.flags[1:], *toolchain])
        first = group.sources[0].relative_to(self.root)
        print(f"clang-tidy {first} and {len(group.sources) - 1} more", flush=True)
        if result.returncode != 0:
            report = result.stdout + result.stderr
            place = re.escape(str(file)) + r":(\d+)"
            print(re.sub(place, lambda match: group.place_of(int(match[1])), report), flush=True)
            return False
        passed.touch()
        return True

    def check(self, files: list[Path]) -> bool:
        print(f"clang-tidy: {len(files)} files; listing those that are not cached", flush=True)
        strays = set(files)
        groups = self.groups_of(strays)
        for file in sorted(strays):
            print(f"{file} is in no CMake target")
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return False not in list(pool.map(self.check_group, groups)) and not strays
