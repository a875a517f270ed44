"""Uses KServe's clients, and prints what they got. Its messages clash with tritonclient's, so it
needs a process of its own."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(grpc_address, url, rows):
    x = np.array(json.loads(rows), np.float32)

    def request(binary, name="x"):
        given = InferInput(name, list(x.shape), "FP32")
        given.set_data_from_numpy(x, binary_data=binary)
        return InferRequest(
            "mlp", [given], request_id="7", parameters={"binary_data_output": binary}
        )

    async def refusal(call):
        try:
            await call
        except Exception as error:
            return str(error)

    rest = InferenceRESTClient(RESTConfig(protocol="v2"))
    async with InferenceGRPCClient(grpc_address) as grpc:
        health = [
            await grpc.is_server_live(),
            await grpc.is_server_ready(),
            await grpc.is_model_ready("mlp"),
            await rest.is_server_live(url),
            await rest.is_server_ready(url),
            await rest.is_model_ready(url, "mlp"),
        ]
        unloaded = [await grpc.is_model_ready("off"), await rest.is_model_ready(url, "off")]
        replies = [await grpc.infer(request(binary)) for binary in (True, False)]
        replies += [await rest.infer(url, request(binary), "mlp") for binary in (True, False)]
        refusals = [
            await refusal(grpc.infer(request(True, "y"))),
            await refusal(rest.infer(url, request(True, "y"), "mlp")),
        ]
    await rest.close()
    answers = [[reply.id, reply.outputs[0].as_numpy().tolist()] for reply in replies]
    print(
        json.dumps(
            {"health": health, "unloaded": unloaded, "answers": answers, "refusals": refusals}
        )
    )


asyncio.run(main(*sys.argv[1:]))
