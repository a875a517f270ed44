"""Trains the bundled example, and writes its files beside this script.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, 1998, UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8 x 8 pixels.
Needs torch, safetensors and scikit-learn.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

HERE = Path(__file__).parent
EARLY_STEP = 8
FINAL_STEP = 400


class Digits(nn.Module):
    """Takes rows of 64 pixels, each from 0 to 16."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(64, 32)
        self.classes = nn.Linear(32, 10)

    def logits(self, x: Tensor) -> Tensor:
        scores: Tensor = self.classes(torch.relu(self.hidden(x / 16)))
        return scores

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        confidence, digit = self.logits(x).softmax(-1).max(-1)
        return {"digit": digit, "confidence": confidence}


def save_module(model: nn.Module, path: Path) -> None:
    """Saves TorchScript without its debug records, which hold the saver's source paths."""
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))


def main() -> None:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels.astype("float32"), labels, test_size=0.25, random_state=0)
    train_x, test_x, train_y, test_y = (torch.from_numpy(part) for part in parts)

    model = Digits()
    save_module(model, HERE / "digits/model.pt")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    paths = {EARLY_STEP: HERE / "digits/model.safetensors", FINAL_STEP: HERE / "final.safetensors"}
    right = {}
    for step in range(1, FINAL_STEP + 1):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model.logits(train_x), train_y))
        optimizer.step()
        if step in paths:
            right[step] = model(test_x)["digit"] == test_y
            accuracy = f"{right[step].float().mean():.3f}"
            metadata = {"format": "pt", "step": str(step), "test_accuracy": accuracy}
            save_file(model.state_dict(), paths[step], metadata)
            print(f"step {step}: test accuracy {accuracy}")

    # The first held-out image that training puts right.
    index = int((right[FINAL_STEP] & ~right[EARLY_STEP]).nonzero()[0])
    (HERE / "digits/sample.json").write_text(json.dumps([test_x[index].int().tolist()]) + "\n")
    print(f"the sample is a {test_y[index]}")


if __name__ == "__main__":
    main()
