"""What it costs to carry tensors to a model that does next to nothing, and back."""

import http.client
import json
import subprocess
import sys
from functools import partial

import numpy as np
import torch

from tests.bench import client_cost
from tests.bench.harness import cpu_seconds
from tests.support.modules import save_model

SHAPES = {"64 floats": (1, 64), "One image": (1, 3, 224, 224), "32 images": (32, 3, 224, 224)}


class PlusOne(torch.nn.Module):
    def forward(self, x):
        return x + 1


def by_json(bench, daemon, x):
    """Sends what Python's json module writes, which is up to 17 digits for each float."""
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    body = json.dumps({"inputs": [tensor]}).encode()
    connection = http.client.HTTPConnection(daemon.http_address)
    bench.callback(connection.close)

    def ask():
        connection.request("POST", "/v2/models/m/infer", body)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response.read()

    (output,) = json.loads(ask())["outputs"]
    np.testing.assert_array_equal(np.array(output["data"], x.dtype).reshape(output["shape"]), x + 1)
    return ask


def in_own_process(*arguments):
    command = [sys.executable, "-m", client_cost.__name__, *map(str, arguments)]
    return float(subprocess.check_output(command))


def interfaces(bench):
    daemon = bench.start(save_model(bench.new_folder() / "m", PlusOne()), "--max-message-size=1GB")
    daemon_cost = partial(client_cost.cost, partial(cpu_seconds, [daemon.process.pid]))
    for title, shape in SHAPES.items():
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.save(file := bench.new_folder() / "x.npy", x)
        bench.compare(
            f"{title}: daemon CPU per request, ms",
            {
                "gRPC": partial(daemon_cost, client_cost.blocking(daemon.address, x)),
                "JSON": partial(daemon_cost, by_json(bench, daemon, x)),
            },
            {"gRPC": ["gRPC"]},
        )
        names = client_cost.CLIENTS
        bench.compare(
            f"{title}: client CPU per request, ms",
            {name: partial(in_own_process, name, daemon.address, file) for name in names},
            {name: [name] for name in names if name.startswith("tritonclient")},
        )
