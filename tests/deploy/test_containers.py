"""The image's and Compose's settings, on the real daemon. No container engine is needed."""

import json
import os
import re
import subprocess

from tests.support.daemon import Daemon, until
from tests.support.paths import EXAMPLE, ROOT
from tests.support.programs import need
from tests.support.servers import free_port

DOCKER = ROOT / "deploy/docker"


def test_the_images_health_check_passes_only_while_the_daemon_is_ready(serve):
    dockerfile = (DOCKER / "Dockerfile").read_text()
    check = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", dockerfile, re.M)[1])
    address = f"127.0.0.1:{free_port()}"

    def is_healthy():
        env = {"PATH": os.environ["PATH"], "TORCHD_METRICS": address}
        return subprocess.run(check, env=env, capture_output=True, check=False).returncode == 0

    assert not is_healthy()
    daemon = serve("--metrics", address, "--drain-delay", "1h", path=EXAMPLE / "digits")
    assert is_healthy()
    daemon.process.terminate()
    until(lambda: not is_healthy())
    assert daemon.get("/v2/health/live")[0] == 200
    daemon.kill()


def test_compose_accepts_the_file_and_the_daemon_its_command(state):
    command = need("docker-compose"), "-f", DOCKER / "compose.yaml", "config", "--format", "json"
    services = json.loads(subprocess.check_output(command))["services"]
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or os.path.exists(volume["source"])
    torchd = services["torchd"]
    assert (ROOT / torchd["build"]["dockerfile"]).exists()
    places = {"/models": torchd["volumes"][0]["source"], "/var/lib/torchd": state}
    daemon = Daemon(*(places.get(word, word) for word in torchd["command"]))
    try:
        assert daemon.ctl("push", "digits", EXAMPLE / "final.safetensors")["version"] == 2
    finally:
        daemon.stop()
