"""Does what a page says, block by block, as its reader would.

- An `sh` block must succeed. A `torchd` command in it is left running, as if in another terminal.
- A `console` block must print what it shows. `...` stands for any text. Column widths do not
  count, nor do a number's digits after the third decimal place.
- The `python` blocks run in this process, and share their variables.

Daemons listen on free ports, which take the place of the page's addresses from then on.
"""

import os
import re
import shlex
import subprocess

import torch

from tests.manual import pages
from tests.support.daemon import Daemon, until

USUAL_ADDRESSES = {
    "--grpc": "127.0.0.1:8001",
    "--http": "127.0.0.1:8000",
    "--metrics": "127.0.0.1:8002",
}
# These commands change nothing, and show what the daemon does in its own time. A reader would
# repeat them.
REPORT = re.compile(r"torchctl (fleet|versions \S+|shadow \S+|watch \S+ --no-follow)")
REFUSAL = re.compile(r"^torchctl: |: blocked$", re.M)


def shows(expected, printed):
    def normalized(text):
        rounded = re.sub(r"\b0\.\d{3,}", lambda number: f"{float(number[0]):.3f}", text)
        return " ".join(rounded.split())

    parts = (re.escape(normalized(part)) for part in expected.split("..."))
    return re.fullmatch(".*".join(parts), normalized(printed)) is not None


class Reader:
    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.daemons = []
        self.variables = {}
        self.replacements = {}

    def run_page(self, text):
        run = {"sh": self.run_script, "console": self.run_transcript, "python": self.run_python}
        for language, block in pages.blocks(text):
            run[language](self._replaced(block))

    def run_script(self, script):
        for part in re.split(r"^(torchd .*)\n", script.replace("\\\n", ""), flags=re.M):
            if part.startswith("torchd "):
                self.start_daemon(shlex.split(part)[1:])
            elif part:
                result = self.shell(part)
                assert result.returncode == 0, result.stdout

    def run_transcript(self, transcript):
        for step in re.split(r"^\$ ", transcript, flags=re.M)[1:]:
            command, expected = re.split(r"\n(?!> )", step, maxsplit=1)
            self._expect(command.replace("\n> ", "\n"), expected)

    def run_python(self, code):
        with torch.enable_grad():
            exec(code, self.variables)

    def start_daemon(self, arguments, **options):
        addresses = dict(USUAL_ADDRESSES)
        for flag in addresses.keys() & set(arguments):
            place = arguments.index(flag) + 1
            addresses[flag], arguments[place] = arguments[place], "127.0.0.1:0"
        daemon = Daemon(*arguments, **options)
        self.daemons.append(daemon)
        actual = daemon.address, daemon.http_address, daemon.metrics_address
        self.replacements |= zip(addresses.values(), actual, strict=True)
        self.monkeypatch.setenv("TORCHD_SERVER", self.daemons[0].address)

    def shell(self, script):
        return subprocess.run(
            ["bash", "-ec", script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    def set_up(self):
        """The first guide's set-up, without its build and install. Enters the new folder."""
        ((_, script),) = pages.blocks(
            pages.section(pages.read("docs/guides/serve-a-model.md"), "Set up")
        )
        self.monkeypatch.chdir(self.shell(f"{script.splitlines()[-1]}; pwd").stdout.strip())
        self.monkeypatch.syspath_prepend(os.getcwd())

    def _replaced(self, text):
        for written, actual in self.replacements.items():
            text = text.replace(written, actual)
        return text

    def _expect(self, command, expected):
        results = []

        def run():
            results.append(self.shell(command))
            return shows(expected, results[-1].stdout)

        try:
            assert until(run) if REPORT.fullmatch(command) else run()
            assert results[-1].returncode == (1 if REFUSAL.search(expected) else 0)
        except AssertionError:
            last = results[-1]
            raise AssertionError(
                f"$ {command}\nexited with {last.returncode} after printing:\n{last.stdout}\n"
                f"The page shows:\n{expected}"
            ) from None
