"""A real Prometheus, with the files of deploy/monitoring/."""

import contextlib
import json
import math
import shutil
import urllib.parse

import yaml

from tests.support.daemon import HTTP
from tests.support.paths import ROOT
from tests.support.programs import need
from tests.support.servers import Server, free_port

MONITORING = ROOT / "deploy/monitoring"


class Prometheus(Server):
    """With short intervals. `aim` edits the config's job, to say where the daemons are."""

    def __init__(self, folder, config_name, aim, daemons):
        file = shutil.copytree(MONITORING, folder) / config_name
        config = yaml.safe_load(file.read_text())
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        aim(config["scrape_configs"][0])
        file.write_text(yaml.dump(config))
        self.address = f"127.0.0.1:{free_port()}"
        super().__init__(
            need("prometheus"),
            f"--config.file={file}",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={self.address}",
            is_up=lambda: self.has_scraped(daemons),
        )

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with HTTP.open(url) as response:
            return json.load(response)["data"]

    def values(self, query):
        results = self.get("query", query=query)["result"]
        return [value for each in results if not math.isnan(value := float(each["value"][1]))]

    def has_scraped(self, daemons):
        with contextlib.suppress(OSError):
            return self.values("count(torchd_ready)") == [daemons]
