"""A real S3 server on loopback, and a proxy that can make it misbehave."""

import contextlib
import http.client
import http.server
import json
import os
import threading
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.session

from tests.support.programs import need
from tests.support.servers import Server, free_port

BUCKET, KEY, SECRET, REGION = "models", "test-key", "test-secret", "us-east-1"


def environment(endpoint, **variables):
    """For a daemon: these credentials and this endpoint, and no way to find others."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
    }
    return inherited | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        **variables,
    }


class S3:
    """SeaweedFS, with one bucket. It can be killed and started again on the same files."""

    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = "master", "volume", "filer", "s3"
        self.ports = {f"{part}.port{api}": free_port() for part in parts for api in ("", ".grpc")}
        self.address = f"127.0.0.1:{self.ports['s3.port']}"
        self.endpoint = f"http://{self.address}"
        config = botocore.config.Config(
            retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy"
        )
        self.client = botocore.session.Session().create_client(
            "s3",
            REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=config,
        )
        self.start()

    def start(self):
        self.server = Server(
            need("weed"),
            "server",
            "-s3",
            "-ip=127.0.0.1",
            f"-dir={self.folder}",
            f"-s3.config={self.folder}/s3.json",
            *(f"-{name}={port}" for name, port in self.ports.items()),
            *(f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("filer", "s3")),
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
            "-master.raftHashicorp",
            "-master.electionTimeout=500ms",
            "-volume.max=100",
            "-volume.minFreeSpace=100MiB",
            is_up=self._takes_writes,
        )

    def _takes_writes(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            self.put("ready", bytes(100_000))
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False
        return True

    def kill(self):
        self.server.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def remove(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=key)

    def sizes(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", [])}

    def keys(self, prefix):
        return list(self.sizes(prefix))

    def uploads(self, prefix):
        listed = self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=prefix)
        return [each["Key"] for each in listed.get("Uploads", [])]


@dataclass
class Request:
    target: str
    method: str
    path: str
    query: dict
    headers: dict  # in lower case
    body: bytes

    def writes(self, folder):
        return self.method == "PUT" and f"/{folder}/" in self.path

    def forward(self):
        """Signs it anew, so it may have been changed. Returns the status, headers and body."""
        url = self.path + "?" * bool(self.query)
        url += urllib.parse.urlencode(self.query, quote_via=urllib.parse.quote)
        kept = {
            k: v for k, v in self.headers.items() if k.startswith(("if-", "range", "content-m"))
        }
        signed = botocore.awsrequest.AWSRequest(
            self.method, f"http://{self.target}{url}", kept, self.body
        )
        credentials = botocore.credentials.Credentials(KEY, SECRET)
        botocore.auth.S3SigV4Auth(credentials, "s3", REGION).add_auth(signed)
        connection = http.client.HTTPConnection(self.target)
        try:
            connection.request(self.method, url, self.body, dict(signed.headers))
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()
        finally:
            connection.close()


def error(status, code):
    return status, [], f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        request = Request(
            self.server.target,
            self.command,
            url.path,
            dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True)),
            {name.lower(): value for name, value in self.headers.items()},
            self.rfile.read(int(self.headers.get("content-length", 0))),
        )
        self.server.seen.append((request.method, request.path, request.query))
        if (response := self.server.handle(request)) is None:
            self.close_connection = True
            return
        status, headers, body = response
        if "/files/" in request.path:
            with self.server.lock:
                self.server.file_bytes += len(request.body) + len(body)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = answer


class Proxy(http.server.ThreadingHTTPServer):
    """`handle` gives the response to a Request, or None to drop the connection."""

    request_queue_size = 128

    def __init__(self, s3, handle=Request.forward):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.handle, self.seen = s3.address, handle, []
        self.lock, self.file_bytes = threading.Lock(), 0  # of stored files, in both directions
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @contextlib.contextmanager
    def holding(self, is_chosen):
        """Holds those requests back meanwhile. Yields an event that says when one has come."""
        held, go_on = threading.Event(), threading.Event()

        def hold(request):
            if is_chosen(request):
                held.set()
                go_on.wait(120)
            return request.forward()

        self.handle = hold
        try:
            yield held
        finally:
            go_on.set()

    def handle_error(self, *_):
        """A daemon that is killed breaks its connections."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
