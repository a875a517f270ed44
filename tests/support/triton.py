"""Triton's model repositories, and its stock clients behind one blocking face."""

import asyncio
import inspect

import torch
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from tritonclient.utils import np_to_triton_dtype

MLP_CONFIG = """
platform: "pytorch_libtorch"
max_batch_size: 8
input [ { name: "INPUT__0" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ 3 ] } ]
"""

LIBRARIES = {
    "grpc": tritonclient.grpc,
    "http": tritonclient.http,
    "grpc.aio": tritonclient.grpc.aio,
    "http.aio": tritonclient.http.aio,
}


def save_version(folder, number, module, name="model.pt"):
    """The folder appears whole, as it does after a rename."""
    draft = folder.parent / f".{folder.name}-{number}"
    draft.mkdir(parents=True)
    torch.jit.save(torch.jit.script(module), draft / name)
    folder.mkdir(exist_ok=True)
    draft.rename(folder / str(number))


def save_triton(folder, config, versions):
    """`versions` has a module for each number."""
    folder.mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    for number, module in versions.items():
        save_version(folder, number, module)
    return folder


class Triton:
    """Passes calls on to an unmodified tritonclient, and waits for their results."""

    def __init__(self, daemon, kind="grpc"):
        self.library, self.is_grpc = LIBRARIES[kind], kind.startswith("grpc")
        self.loop = asyncio.new_event_loop()

        async def connect():
            address = daemon.address if self.is_grpc else daemon.http_address
            return self.library.InferenceServerClient(address)

        self.client = self.loop.run_until_complete(connect())

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self.client, name)(*arguments, **options)
            return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

        return call

    def json(self, name, *arguments):
        """The reply as a dict, whichever the transport."""
        reply = getattr(self, name)(*arguments, **({"as_json": True} if self.is_grpc else {}))
        return reply.get("config", reply.get("models", reply)) if self.is_grpc else reply

    def inputs(self, arrays, **options):
        inputs = []
        for name, value in arrays.items():
            array = value.numpy() if isinstance(value, torch.Tensor) else value
            datatype = np_to_triton_dtype(array.dtype)
            inputs.append(self.library.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array, **options)
        return inputs

    def outputs(self, *names, **options):
        return [self.library.InferRequestedOutput(name, **options) for name in names]

    def ask(self, model, arrays, **options):
        return self.infer(model, self.inputs(arrays), **options)

    def version_of(self, result):
        reply = result.get_response()
        return reply.model_version if self.is_grpc else reply["model_version"]

    def tensors(self, kind, model):
        """Metadata's inputs or outputs."""
        listed = self.json("get_model_metadata", model)[kind]
        return {t["name"]: (t.get("datatype", ""), list(map(int, t["shape"]))) for t in listed}
