"""The tools that torchd was built with, for building packages and plugins against it."""

import os
import re
import subprocess

from tests.support.paths import BIN


def setting(name):
    cache = (BIN.parent / "CMakeCache.txt").read_text()
    return re.search(rf"^{name}:\w+=(.*)$", cache, re.MULTILINE)[1]


def compiler(language="CXX"):
    """A sanitizer's Clang needs its toolchain file, so the environment's GCC stands in for it."""
    if setting("TORCHD_SANITIZE"):
        tools = os.path.dirname(setting("CMAKE_COMMAND"))
        return f"{tools}/{'c++' if language == 'CXX' else 'cc'}"
    return setting(f"CMAKE_{language}_COMPILER")


def cmake(*arguments):
    tools = os.path.dirname(setting("CMAKE_COMMAND"))
    environment = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    subprocess.run(["cmake", *map(str, arguments)], env=environment, check=True)
