#!/usr/bin/python3
"""Opens a trace in Perfetto's UI and saves a picture of it. It needs Debian's chromium and the UI that tests/run.sh
installs. The browser reaches nothing but this script's server on loopback.

tests/manual.py makes docs/images/pp-view.png with it.
"""

import argparse
import functools
import http.server
import json
import threading
from pathlib import Path

from harness import perfetto
from harness.chromium import Chromium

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
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.trace = options.trace.resolve()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        with Chromium(address) as browser:
            browser.open(f"http://{address}/", *options.size, prelude="localStorage.cookieAck = 'true'")
            browser.evaluate(READY)
            print(*browser.evaluate(f"({SHOW_TRACE})({json.dumps(options.expand)})"), sep="\n")
            options.picture.write_bytes(browser.screenshot())


if __name__ == "__main__":
    main()
