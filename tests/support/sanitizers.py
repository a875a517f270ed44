"""What differs when the programs under test were built with AddressSanitizer."""

import pytest

from tests.support.toolchain import setting

SANITIZED = bool(setting("TORCHD_SANITIZE"))

measures_memory = pytest.mark.skipif(SANITIZED, reason="the sanitizer pads and keeps memory")
