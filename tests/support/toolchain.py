"""The tools that torchd was built with, for building packages and plugins against it."""

import os
import re
import subprocess

from tests.support.paths import BIN


def setting(name):
    cache = (BIN.parent / "CMakeCache.txt").read_text()
    return re.search(rf"^{name}:\w+=(.*)$", cache, re.MULTILINE)[1]


def cmake(*arguments):
    tools = os.path.dirname(setting("CMAKE_COMMAND"))
    environment = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    subprocess.run(["cmake", *map(str, arguments)], env=environment, check=True)
