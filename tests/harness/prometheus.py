"""A daemon's metrics, and the real Prometheus that reads them."""

import json
import os
import re
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

from harness.product import ROOT

SHIPPED = ROOT / "deploy/prometheus"
SERVE_METRICS = "--metrics-listen=127.0.0.1:0"


def program(name):
    path = Path(os.environ.get("NDTRACE_DEPS", ROOT / ".deps")) / "prometheus/usr/bin" / name
    assert path.exists(), f"there is no {path}; tests/run.sh installs it"
    return path


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", timeout=60) as response:
        return response.read().decode()


def metrics_address(daemon):
    """Of a daemon that was given SERVE_METRICS."""
    return re.search(r"metrics are at http://(\S+)/metrics", daemon.stderr)[1]


def metric_values(daemon, name):
    lines = get(metrics_address(daemon), "/metrics").splitlines()
    return [float(line.rpartition(" ")[2]) for line in lines if re.match(rf"{name}[{{ ]", line)]


class Prometheus:
    """With the shipped settings and rules, but for the daemon's port and the intervals."""

    def __init__(self, product, daemon):
        folder = product.new_path("prometheus")
        shutil.copytree(SHIPPED, folder)
        settings = folder / "prometheus.yml"
        text = settings.read_text().replace("127.0.0.1:9437", metrics_address(daemon))
        settings.write_text(text.replace("15s", "1s"))
        flags = [f"--config.file={settings}", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:0"]
        self.process = product.spawn([program("prometheus"), *flags])
        self.process.wait_for(lambda: "ready to receive" in self.process.stderr, "Prometheus to start")
        self.address = re.search(r'"Listening on" address=(\S+)', self.process.stderr)[1]

    def api(self, path, **parameters):
        return json.loads(get(self.address, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def query(self, expression):
        """Pairs of labels and value."""
        return [(each["metric"], float(each["value"][1])) for each in self.api("query", query=expression)["result"]]

    def wait_for(self, expression):
        return self.process.wait_for(lambda: self.query(expression), expression)
