"""Every RPC and route, as the protos and docs list them, and a way to try each."""

import http.client
import json

import grpc
from google.protobuf.message_factory import GetMessageClass
from tritonclient.grpc import service_pb2

from tests.support.wire import admin_pb, inference_pb

RPCS = {
    method.name: method
    for module in (inference_pb, admin_pb, service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if not any(word in method.name for word in ("SharedMemory", "Trace", "Log"))
}


def try_rpc(channel, name, model, metadata=()):
    """The code of a request that only names the model. It changes what such a request can."""
    method = RPCS[name]
    request = GetMessageClass(method.input_type)()
    fields = method.input_type.fields_by_name
    if "start" in fields:
        request.start.model = model
    for field in {"model", "model_name", "name"} & set(fields):
        setattr(request, field, model)
    if "history_only" in fields:
        request.history_only = True
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{name}")
    try:
        replies = list(call(iter([request.SerializeToString()]), metadata=metadata, timeout=60))
    except grpc.RpcError as error:
        return error.code().name
    if name == "ModelStreamInfer":  # which has no codes for its requests
        text = service_pb2.ModelStreamInferResponse.FromString(replies[0]).error_message
        return "PERMISSION_DENIED" if "needs the role" in text else "OK"
    return "OK"


def try_route(daemon, route, body=None, headers=(), context=None):
    """The status and the body of a request such as "GET /v2"."""
    if context is None:
        connection = http.client.HTTPConnection(daemon.http_address, timeout=60)
    else:
        connection = http.client.HTTPSConnection(daemon.http_address, timeout=60, context=context)
    try:
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request(*route.split(), text, dict(headers))
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def rest_request(x):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [*x.shape], "data": x.tolist()}]}
