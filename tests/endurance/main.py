"""The long forms of the reliability tests."""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from tests.endurance.kills import kills
from tests.endurance.soak import soak

TESTS = {"kills": partial(kills, rounds=200), "soak": partial(soak, requests=10**6, swaps=1000)}


def main():
    parser = argparse.ArgumentParser(prog="./run endure", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(TESTS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for name in arguments.names or TESTS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            figures = TESTS[name](Path(folder), seed=arguments.seed)
        print(f"{name} passed in {time.monotonic() - start:.0f} s")
        for key, value in figures.items():
            print(f"  {key}: {value}", flush=True)


if __name__ == "__main__":
    main()
