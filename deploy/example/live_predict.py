"""Asks about the example's 8 until interrupted, and prints each new version's answer.

Needs only the torchd client.
"""

import contextlib
import json
from pathlib import Path

import numpy as np

import torchd


def main() -> None:
    sample = Path(__file__).parent / "digits/sample.json"
    eight = np.array(json.loads(sample.read_text()), np.float32)
    last = None
    with torchd.Client(timeout=30) as client, contextlib.suppress(KeyboardInterrupt):
        while True:
            answer = client.predict("digits", x=eight)
            if answer.version != last:
                last, digit, confidence = answer.version, answer["digit"], answer["confidence"]
                print(f"version {last} says {digit[0]}, confidence {confidence[0]:.6f}", flush=True)


if __name__ == "__main__":
    main()
