"""Daemons that share a bucket."""

import json
import uuid

import grpc

from tests.support.daemon import Daemon, until
from tests.support.s3 import BUCKET, environment
from tests.support.wire import inference_grpc, predict_request


class Fleet:
    """On a prefix of its own. Replicas that are still in use at the end must stop cleanly."""

    def __init__(self, s3, poll="50ms"):
        self.s3, self.poll, self.replicas = s3, poll, []
        self.prefix = f"fleets/{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{BUCKET}/{self.prefix}"

    def add(self, *arguments, through=None, poll=None, env=None, **options):
        """Replicas are named a, b, c, and so on."""
        name = chr(ord("a") + len(self.replicas))
        flags = "--store", self.url, "--replica-name", name, "--poll-interval", poll or self.poll
        env = environment((through or self.s3).endpoint, **(env or {}))
        self.replicas.append(Daemon(*arguments, *flags, env=env, **options))
        return self.replicas[-1]

    def running(self):
        return [replica for replica in self.replicas if replica.process.returncode is None]

    def until_all_serve(self, model, version):
        for replica in self.running():
            until(lambda r=replica: (info := r.info(model)) and info.current_version == version)

    def keys(self, folder):
        start = f"{self.prefix}/{folder}/"
        return [key.removeprefix(start) for key in self.s3.keys(start)]

    def envelope(self, model):
        return json.loads(self.s3.get(f"{self.prefix}/manifests/{model}.json"))

    def stray_files(self, model):
        """Fails if a file that the manifest names is missing."""
        files = self.envelope(model)["files"]
        named = {f"{digest}.{file['generation']}" for digest, file in files.items()}
        stored = set(self.keys(f"files/{model}"))
        assert named <= stored
        return stored - named

    def __enter__(self):
        return self

    def __exit__(self, *error):
        running = self.running()
        try:
            for replica in running:
                replica.stop()
        finally:
            for replica in running:
                replica.kill()


class Balancer:
    """A stock client that takes addresses in turn, and retries UNAVAILABLE as the docs advise."""

    def __init__(self, addresses):
        retries = {
            "maxAttempts": 5,
            "initialBackoff": "0.05s",
            "maxBackoff": "1s",
            "backoffMultiplier": 2,
            "retryableStatusCodes": ["UNAVAILABLE"],
        }
        config = {
            "loadBalancingConfig": [{"round_robin": {}}],
            "healthCheckConfig": {"serviceName": ""},
            "methodConfig": [
                {"name": [{"service": "torchd.v1.Inference"}], "retryPolicy": retries}
            ],
        }
        options = {
            "grpc.service_config": json.dumps(config),
            "grpc.enable_http_proxy": 0,
            "grpc.max_reconnect_backoff_ms": 1000,
        }
        self.channel = grpc.insecure_channel("ipv4:" + ",".join(addresses), list(options.items()))
        self.inference = inference_grpc.InferenceStub(self.channel)

    def call(self, model, inputs):
        return self.inference.Predict.future(predict_request(model, inputs), timeout=120)
