"""The commands in deploy/events, against stand-ins for a chat server, scontrol and kubectl."""

import http.server
import json
import os
import threading

import pytest
from harness.product import ROOT

EXAMPLES = ROOT / "deploy/events"
STALL = {
    "kind": "stall",
    "time": "2026-01-02T03:04:05.678Z",
    "summary": "Rank 2 never entered AllReduce #7.",
    "cause": "never_entered",
    "inferred": False,
    "culprits": [{"rank": 2, "host": "gpu07.site", "gpu": "GPU-a"}],
    "job": "```<!channel> $(reboot)",
    "uid": 1000,
    "attempt": 0,
}
LOST_GPU = {**STALL, "kind": "hardware", "cause": "xid", "xid": 79}


def run(product, script, event, *arguments, env=None):
    process = product.spawn([EXAMPLES / script, *arguments], env)
    process.send(json.dumps(event))
    process.wait()
    return process


def test_the_chat_gets_the_culprit_and_a_name_that_calls_nobody(product):
    posts = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posts) == 1 else 500)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url_file = product.new_path("url")
        url_file.write_text(f"http://127.0.0.1:{server.server_port}/secret\n")
        run(product, "notify-chat.py", STALL, url_file, env={"no_proxy": "*"}).succeed()
        refused = run(product, "notify-chat.py", STALL, url_file, env={"no_proxy": "*"})
        server.shutdown()
    text = posts[0]["text"]
    assert "culprit: rank 2 on gpu07.site" in text and "<" not in text and text.count("`") == 6
    assert refused.exit_code == 1 and "500" in refused.stderr and "secret" not in refused.stderr


@pytest.mark.parametrize(
    "tool, arguments",
    [
        ("kubectl", ["cordon", "gpu07.site"]),
        ("scontrol", ["update", "NodeName=gpu07", "State=DRAIN", f"Reason=ndtrace: hardware at {STALL['time']}"]),
    ],
)
def test_a_node_is_drained_only_when_told_and_for_its_own_fault(product, tool, arguments):
    calls = product.new_path("calls")
    stand_in = product.folder / tool
    stand_in.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >> '{calls}'\n")
    stand_in.chmod(0o755)

    def drain(event, *flags):
        return run(
            product, "drain-node.py", event, tool, *flags, env={"PATH": f"{product.folder}:{os.environ['PATH']}"}
        )

    def on(*hosts):
        return {**LOST_GPU, "culprits": [{"rank": None, "host": host, "gpu": None} for host in hosts]}

    assert f"would run {tool} {arguments[0]}" in drain(LOST_GPU).succeed().stdout
    assert "would run" in drain(STALL, "--also=stall").succeed().stdout
    for harmless in STALL, {**LOST_GPU, "xid": 31}, on("a", "b"), on(None):
        drain(harmless, "--apply").succeed()
    for host in "--all", "gpu[01-64]", "ALL":
        assert drain(on(host), "--apply").exit_code == 1
    assert not calls.exists()
    drain(LOST_GPU, "--apply").succeed()
    assert calls.read_text().splitlines() == arguments
