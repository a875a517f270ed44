"""Pushes each file whose name it reads, and prints a line when that version serves."""

import argparse
import sys

import torchd

parser = argparse.ArgumentParser()
parser.add_argument("address")
parser.add_argument("model")
parser.add_argument("--partial", action="store_true")
arguments = parser.parse_args()
with torchd.Client(arguments.address) as client:
    for line in sys.stdin:
        print(
            client.push(arguments.model, line[:-1], partial=arguments.partial).version, flush=True
        )
