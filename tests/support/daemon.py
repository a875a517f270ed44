"""The real daemon as a process, and stock clients for it."""

import contextlib
import json
import queue
import re
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import grpc
import safetensors.torch
from prometheus_client.parser import text_string_to_metric_families

from tests.support.paths import BIN
from tests.support.wire import admin_grpc, admin_pb, inference_grpc, outputs_of, predict_request

ANY_PORTS = {"--grpc": "127.0.0.1:0", "--http": "127.0.0.1:0", "--metrics": "127.0.0.1:0"}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(condition, timeout=60, interval=0.005):
    """Polls until `condition` gives something true, and returns that. A long wait polls less."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, "the condition never held"
        time.sleep(max(interval, min(waited / 25, 0.1)))
    return result


def with_any_ports(arguments):
    ports = [part for item in ANY_PORTS.items() if item[0] not in arguments for part in item]
    return [*map(str, arguments), *ports]


class Stream:
    """An open PredictStream call."""

    def __init__(self, inference, model):
        self.model, self.requests = model, queue.SimpleQueue()
        self.call = inference.PredictStream(iter(self.requests.get, None), timeout=120)

    def send(self, inputs, **fields):
        self.requests.put(predict_request(fields.pop("model", self.model), inputs, **fields))

    def ask(self, inputs, **fields):
        self.send(inputs, **fields)
        return next(self.call)

    def predict(self, **inputs):
        return outputs_of(self.ask(inputs))

    def close(self):
        self.requests.put(None)
        assert list(self.call) == []


class Daemon:
    def __init__(self, *arguments, ready=True, command=(BIN / "torchd",), **popen):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *with_any_ports(arguments)], stderr=self.output, **popen
        )
        try:
            found = self.wait_for_log(r"listening: grpc \S+:(\d+) http (\S+) metrics (\S+)")
            self.address = f"127.0.0.1:{found[1]}"
            self.http_address, self.metrics_address = found[2], found[3]
            options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
            self.channel = grpc.insecure_channel(self.address, options)
            self.inference = inference_grpc.InferenceStub(self.channel)
            self.admin = admin_grpc.AdminStub(self.channel)
            if ready:
                self.wait_for_log(r"INFO +ready")
        except BaseException:
            self.process.kill()
            raise

    def log(self):
        return Path(self.output.name).read_text()

    def status(self, key):
        """A number from /proc/PID/status, with sizes in bytes."""
        text = Path(f"/proc/{self.process.pid}/status").read_text()
        number, unit = re.search(rf"{key}:\s*(\d+)( kB)?", text).groups()
        return int(number) * (1024 if unit else 1)

    def threads(self):
        """Each thread's name, and its time in user mode in ticks."""
        found = []
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                name, rest = (task / "stat").read_text().split("(", 1)[1].rsplit(")", 1)
                found.append((name, int(rest.split()[11])))
        return found

    def reset_peak_memory(self):
        """Returns the resident memory, from which VmHWM now starts."""
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.status("VmHWM")

    def wait_for_log(self, pattern):
        def search():
            running = self.process.poll() is None
            found = re.search(pattern, self.log())
            assert found or running, self.log()
            return found

        try:
            return until(search)
        except AssertionError as error:
            raise AssertionError(f"no {pattern!r} in:\n{self.log()}") from error

    def wait_for_polls(self, models):
        """Returns once the daemon has seen, and acted on, the present state of the folder `models`.

        The sign is a broken model there, whose problem follows each edit. A model's own change may
        be noticed a poll later than the sentinel's, so there is more than one edit.
        """
        (sentinel := models / "sentinel").mkdir(exist_ok=True)
        for _ in range(3):
            name = f"Unknown{uuid.uuid4().hex}"
            (sentinel / "config.json").write_text(json.dumps({"architecture": name}))
            until(lambda name=name: (info := self.info("sentinel")) and name in info.problem)

    def stop(self):
        """Fails unless the daemon was still running, and drains cleanly."""
        self.channel.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            assert self.process.wait(60) == 0, self.log()
            assert "] RAW: " not in self.log()  # how Abseil reports its own misuse
        finally:
            self.process.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.channel.close()

    def call(self, model, inputs, timeout=120, **fields):
        """Starts a Predict call, and returns its future."""
        return self.inference.Predict.future(
            predict_request(model, inputs, **fields), timeout=timeout
        )

    def predict(self, model, **inputs):
        return outputs_of(self.call(model, inputs).result())

    def stream(self, model):
        return Stream(self.inference, model)

    def push(self, model, checkpoint, metadata=None, **start):
        """`checkpoint` is a state dict, or a file's bytes."""
        if isinstance(checkpoint, dict):
            copies = {name: tensor.clone().contiguous() for name, tensor in checkpoint.items()}
            checkpoint = safetensors.torch.save(copies, metadata)
        part = admin_pb.UploadStateDictRequest
        parts = [part(start=part.Start(model=model, **start))]
        parts += [part(data=checkpoint[i : i + 2**20]) for i in range(0, len(checkpoint), 2**20)]
        return self.admin.UploadStateDict(iter(parts)).change

    def pull(self, model, version=0, **fields):
        request = admin_pb.DownloadStateDictRequest(model=model, version=version, **fields)
        return b"".join(part.data for part in self.admin.DownloadStateDict(request))

    def run_ctl(self, *arguments, server=None, **options):
        command = [BIN / "torchctl", "--server", server or self.address, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    def ctl(self, *arguments, server=None):
        """Runs torchctl --json, which must succeed."""
        result = self.run_ctl("--json", *arguments, server=server)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        """Runs torchctl, which must be refused, and returns why."""
        result = self.run_ctl(*arguments)
        assert result.returncode == 1, result.stdout + result.stderr
        return result.stderr

    def versions(self, model):
        listed = self.admin.ListVersions(admin_pb.ListVersionsRequest(model=model))
        return {info.version: info for info in listed.versions}

    def events(self, model):
        request = admin_pb.WatchEventsRequest(model=model, history=1000, history_only=True)
        return [response.event for response in self.admin.WatchEvents(request)]

    def info(self, model):
        models = self.admin.ListModels(admin_pb.ListModelsRequest()).models
        return next((info for info in models if info.name == model), None)

    def get(self, path, address=None):
        try:
            with HTTP.open(f"http://{address or self.http_address}{path}") as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, path, body, headers=None, method="POST"):
        """Sends bytes as they are, and anything else as JSON. Returns status, JSON and headers."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url = f"http://{self.http_address}{path}"
        try:
            response = HTTP.open(urllib.request.Request(url, data, headers or {}, method=method))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.loads(response.read()), response.headers

    def samples(self, prefix=""):
        lines = self.get("/metrics", self.metrics_address)[1].split("\n")
        text = "\n".join(line for line in lines if line.startswith(prefix))  # parsing is slow
        families = text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the matching series; None if there is none."""
        values = [
            s.value
            for s in self.samples(name)
            if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(values) if values else None
