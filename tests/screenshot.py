#!/usr/bin/python3
"""Opens a trace in Perfetto's UI and saves a picture of it. It needs Debian's chromium and the UI that tests/run.sh
installs. The browser reaches nothing but this script's server on loopback.

docs/export.md has the commands that make docs/images/pp-view.png.
"""

import argparse
import base64
import functools
import http.server
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from harness import perfetto

TIMEOUT_S = 300

# Runs in the page. The UI keeps its state and actions in the globals `globals` and `Actions`.
SHOW_TRACE = """async (pattern) => {
  const until = async (ready) => { while (!ready()) await new Promise((done) => setTimeout(done, 100)); };
  const groups = () => Object.values(globals.state.trackGroups);
  const idle = () => globals.numQueuedQueries === 0 && !document.querySelector(".progress-anim");
  await until(() => groups().length > 0 && idle());
  globals.dispatch(Actions.setSidebar({visible: false}));
  for (const group of groups()) {
    if (group.name.match(pattern)) globals.dispatch(Actions.toggleTrackGroupCollapsed({groupKey: group.key}));
  }
  const [engine] = globals.engines.values();
  const sql = "select min(ts) as start, max(ts + dur) as end from slice where category = 'overview'";
  const {start, end} = (await engine.query(sql)).firstRow({start: 1n, end: 1n});
  if (start !== null) globals.timeline.updateVisibleTime({start, end});
  for (let quiet = 0; quiet < 30; quiet = idle() ? quiet + 1 : 0) await new Promise((done) => setTimeout(done, 100));
  return groups().map((group) => group.name);
}"""
READY = """new Promise((done) => setInterval(() => document.querySelector(".sidebar") && done(), 100))"""


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves the UI and the trace. As the browser's proxy, it refuses all else."""

    def do_GET(self):
        # This build of the UI opens /localtrace once the other two have answered.
        if self.path in ("/vizviewer_info", "/file_info", "/localtrace"):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.trace.read_bytes() if self.path == "/localtrace" else b"{}")
        elif self.path.startswith("/"):
            super().do_GET()
        else:
            self.send_error(403)

    def log_message(self, *arguments):
        pass


class Browser:
    """Headless Chromium, steered by the DevTools protocol over its descriptors 3 and 4."""

    def __init__(self, profile, address):
        flags = ["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage"]
        flags += ["--disable-background-networking", f"--user-data-dir={profile}"]
        flags += [f"--proxy-server=http://{address}", f"--proxy-bypass-list=<-loopback>;{address}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        shell = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self.process = subprocess.Popen(shell + flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._numbers = itertools.count(1)
        self._unread = b""
        self._session = {}

    def call(self, method, **parameters):
        request = {"id": next(self._numbers), "method": method, "params": parameters, **self._session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self._unread:
                self._unread += self.process.stdout.read1() or sys.exit("chromium is missing, ended or timed out")
            message, _, self._unread = self._unread.partition(b"\0")
            reply = json.loads(message)
            if reply.get("id") == request["id"]:
                if "error" in reply or "exceptionDetails" in reply["result"]:
                    sys.exit(f"{method} failed: {reply}")
                return reply["result"]

    def open(self, url, width, height):
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Page.enable")
        self.call("Page.addScriptToEvaluateOnNewDocument", source="localStorage.cookieAck = 'true'")
        self.call("Page.navigate", url=url)

    def evaluate(self, script):
        return self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)["result"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--expand", default="^Along", help="a regular expression for the sections to open")
    parser.add_argument("--size", type=int, nargs=2, default=[1600, 800], metavar=("WIDTH", "HEIGHT"))
    options = parser.parse_args()
    if not options.trace.is_file():
        parser.error(f"{options.trace} is not a file")

    handler = functools.partial(Files, directory=perfetto.ui_folder().parent)
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # The browser's children may still be writing.
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, folder as profile:
        server.trace = options.trace.resolve()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        browser = Browser(profile, address)
        deadline = threading.Timer(TIMEOUT_S, browser.process.terminate)
        deadline.start()
        try:
            browser.open(f"http://{address}/", *options.size)
            browser.evaluate(READY)
            print(*browser.evaluate(f"({SHOW_TRACE})({json.dumps(options.expand)})")["value"], sep="\n")
            options.picture.write_bytes(base64.b64decode(browser.call("Page.captureScreenshot")["data"]))
        finally:
            deadline.cancel()
            browser.process.terminate()
            browser.process.communicate()


if __name__ == "__main__":
    main()
