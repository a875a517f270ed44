"""Small modules that several tests serve."""

import mmap

import torch
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(4, 8)
        self.second = nn.Linear(8, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(torch.tanh(self.first(x)))


class Deep(nn.Module):
    """Large enough for versions to share its layers."""

    WIDTH, DEPTH = 256, 16

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH) for _ in range(self.DEPTH))
        for layer in self.layers:
            layer.weight.data.mul_(2)  # so that the first layers show in the answer

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return x

    def save(self, folder, config=None):
        traced = torch.jit.trace(self, torch.zeros(1, self.WIDTH), check_trace=False)
        return save_model(folder, traced, config)


class Lstm(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.lstm = nn.LSTM(4, 6, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x: Tensor):
        return self.lstm(x.unsqueeze(1).repeat(1, 3, 1))[0]


class Tied(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x: Tensor):
        return self.head(self.embedding(x.argmax(-1)) + x)


class Accumulator(Mlp):
    """Adds to each row the sum of all the rows that it has been given."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(torch.tanh(self.first(x + self.total.add_(x.sum(0)))))


class Holder(nn.Module):
    """Answers with its own buffers, whose names may be dotted."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            owner = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            owner.register_buffer(leaf, tensor)

    def forward(self):
        return dict(self.named_buffers())


class Gated(Mlp):
    """Given a Gate's path, stays inside `forward` until the gate opens."""

    def forward(self, x: Tensor, gate: str = "") -> Tensor:
        if gate != "":
            flags = torch.from_file(gate, shared=True, size=2, dtype=torch.uint8)
            flags[1].fill_(1)
            while int(flags[0]) == 0:
                flags[1].fill_(1)
        return self.second(torch.tanh(self.first(x)))


class Gate:
    def __init__(self, path):
        path.write_bytes(bytes(2))
        self.path = str(path)
        with path.open("r+b") as file:
            self.flags = mmap.mmap(file.fileno(), 2)

    def entered(self):
        return self.flags[1] == 1

    def open(self):
        self.flags[0] = 1


def save_model(folder, module, config=None):
    """Writes a model folder. `module` is scripted unless it is TorchScript already."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.jit.save(torch.jit.script(module), folder / "model.pt")
    if config is not None:
        (folder / "torchd.yaml").write_text(config)
    return folder


def save_holder(folder, tensors, config=None):
    """Writes the folder of a Holder whose own buffers are zeros like `tensors`."""
    zeros = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in tensors.items()}
    traced = torch.jit.trace(Holder(zeros), (), strict=False, check_trace=False)
    return save_model(folder, traced, config)
