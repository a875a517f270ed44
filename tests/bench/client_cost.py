"""Prints a Python client's CPU time for each request, in ms: CLIENT ADDRESS FILE.npy SECONDS

Each client needs a process of its own, as the time depends on what the process has freed before.
"""

import asyncio
import sys
import time

import grpc
import numpy as np
import tritonclient.grpc

import torchd
from torchd._schema import message


def triton(address, x):
    client = tritonclient.grpc.InferenceServerClient(address)

    def ask():
        tensor = tritonclient.grpc.InferInput("x", x.shape, "FP32")
        tensor.set_data_from_numpy(x)
        return client.infer("m", [tensor]).as_numpy("output")

    return ask


def triton_reusing_memory(address, x):
    """Once a process has freed a block this large, glibc keeps 62 MiB of free memory."""
    np.empty(31 << 20, np.uint8)
    return triton(address, x)


def blocking(address, x):
    client = torchd.Client(address)
    return lambda: client.predict("m", x=x)["output"]


def with_asyncio(address, x):
    client, loop = torchd.AsyncClient(address), asyncio.new_event_loop()
    return lambda: loop.run_until_complete(client.predict("m", x=x))["output"]


def only_grpcio(address, x):
    """The least that a client can spend: the request is ready, and the reply is not parsed."""
    np.empty(31 << 20, np.uint8)
    tensor = {"dtype": "DTYPE_F32", "shape": x.shape, "data": x.tobytes()}
    request = message("PredictRequest", model="m", inputs=[{"name": "x", "tensor": tensor}])
    wire, size = request.SerializeToString(), x.nbytes
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    call = grpc.insecure_channel(address, options).unary_unary("/torchd.v1.Inference/Predict")
    return lambda: np.frombuffer(memoryview(call(wire))[-size:], x.dtype).reshape(x.shape)


CLIENTS = {
    "tritonclient": triton,
    "tritonclient, reusing memory": triton_reusing_memory,
    "Client": blocking,
    "AsyncClient": with_asyncio,
    "Only grpcio": only_grpcio,
}


def cost(clock, ask, seconds):
    """Milliseconds of `clock` for each request, with one in flight."""
    ask()
    count, before, start = 0, clock(), time.perf_counter()
    while time.perf_counter() - start < seconds:
        ask()
        count += 1
    return (clock() - before) / count * 1e3


def main(name, address, file, seconds):
    x = np.load(file)
    ask = CLIENTS[name](address, x)
    print(cost(time.process_time, ask, float(seconds)))
    np.testing.assert_array_equal(ask(), x + 1, strict=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
