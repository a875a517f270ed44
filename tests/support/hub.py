"""A model hub on loopback, with as much of Hugging Face's API as `hf download` uses."""

import contextlib
import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def stalled_download(published, target, *options):
    """Yields `hf download` as a process. The weights stall halfway until the block ends."""
    files = {
        str(path.relative_to(published)): path.read_bytes()
        for path in sorted(published.rglob("*"))
        if path.is_file()
    }
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    commit = hashlib.sha1(json.dumps(tree).encode()).hexdigest()
    info = {"id": "acme/m", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    started, resumed = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            if "/resolve/" in path:
                body = files[path.split("/", 5)[5]]
            else:
                body = json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            return body

        def do_GET(self):
            # The tests poll so often that the order of the requests would otherwise matter.
            if "tokenizer" in self.path:
                started.wait()
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2])
            if body is files["model.safetensors"]:
                started.set()
                resumed.wait()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[len(body) // 2 :])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {
            "PATH": os.environ["PATH"],
            "HF_HOME": str(published.parent / "hf-home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DOWNLOAD_TIMEOUT": "120",
        }
        command = ["hf", "download", "acme/m", "--local-dir", target, *options]
        hf = subprocess.Popen(command, env=env)
        try:
            yield hf
        finally:
            started.set()
            resumed.set()
            hf.wait()
            server.shutdown()


def download(published, target, *options):
    with stalled_download(published, target, *options) as hf:
        pass
    assert hf.returncode == 0
