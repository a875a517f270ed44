import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TORCHD_BIN", ROOT / "build/release/bin"))
EXAMPLE = ROOT / "deploy/example"
SAMPLES = ROOT.parent / "shared/files"
