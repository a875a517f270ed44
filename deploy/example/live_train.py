"""Trains the example's model from the served weights, and pushes it every few steps.

Start `./run serve` and live_predict.py first. Needs what train.py needs, and the torchd client.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from train import Digits

import torchd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--push-every", type=int, default=20)
    arguments = parser.parse_args()
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.from_numpy(pixels).float(), torch.from_numpy(digits)

    with torchd.Client() as client:
        model = Digits()
        model.load_state_dict(client.pull("digits"))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        pushes = {}
        for step in range(1, arguments.steps + 1):
            loss = nn.functional.cross_entropy(model.logits(x), y)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            if step % arguments.push_every == 0:
                # With `automatic`, a rollback is not undone by the next push.
                pushes[step] = client.push_in_background(
                    "digits", model, metadata={"step": step, "loss": loss}, automatic=True
                )
        for step, push in pushes.items():
            change = push.result()
            print(f"step {step} is version {change.version}{', staged' if change.staged else ''}")


if __name__ == "__main__":
    main()
