"""Programs that the test environment cannot bring."""

import os
import shutil

import pytest


def need(name):
    """Its path. Without it the test is skipped, but not in CI."""
    path = shutil.which(name)
    if path is None:
        give_up = pytest.fail if os.environ.get("TORCHD_TESTS_NEED_PROGRAMS") else pytest.skip
        give_up(f"{name} is not installed")
    return path
