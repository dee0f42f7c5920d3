"""Hosts whose clocks are wrong by a known amount, and checks of what ndtrace makes of them."""

import json
import os
import random
import socket
import sys
import time
from pathlib import Path

import pytest
from harness.cluster import Cluster, require_namespaces
from harness.fakes import FAKES
from harness.product import CLI, Capture

# Keywords of relay.py, in its order.
BAD_LINK = {"out_ms": 4, "back_ms": 1, "jitter_ms": 2, "loss": 0.2}
NO_UDP = {**BAD_LINK, "loss": 1}
SHIFT_S = 1000


def add_relay(cluster, link):
    """Sends all traffic between the nodes through relay.py."""
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("tunnel devices cannot be made here")
    relay = cluster.switch.spawn(
        [sys.executable, Path(__file__).with_name("relay.py"), len(cluster.nodes), *link.values()]
    )
    relay.wait_for(lambda: relay.stdout, "the relay")
    for number, node in enumerate(cluster.nodes, 1):
        namespace = next(word for word in node.wrapper if word.startswith("--net=")).partition("=")[2]
        Cluster._ip(cluster.switch, f"link set tun{number} netns {namespace}")
        Cluster._ip(node, f"link set tun{number} up", f"route add {cluster.subnet}.0/25 dev tun{number} src {node.ip}")


class DriftingCluster:
    """Real daemons in network and time namespaces, seconds apart and drifting up to 50 ppm, with a fake rank each."""

    def __init__(self, cluster, count, link=None, **settings):
        chance = random.Random(count)
        self.offsets_s = chance.sample(range(1, 60), count)
        self.ppm = [50, -50, *(chance.uniform(-50, 50) for _ in range(count - 2))]
        self.nodes = cluster.make(count, net=True, clock_offsets_s=self.offsets_s)
        if link:
            add_relay(cluster, link)
        self.epoch_ns, wall_ns = time.monotonic_ns(), time.time_ns()
        for node, offset_s, ppm in zip(self.nodes, self.offsets_s, self.ppm):
            drift = f"{ppm} {self.epoch_ns + offset_s * 10**9} {wall_ns}"
            node.env.update(LD_PRELOAD=FAKES / "libdrift.so", FAKE_DRIFT=drift)
            node.launch(peer_listen=f"0.0.0.0:{cluster.port}", **settings)
        self.job = cluster.start_job()
        self.asked_ns = []

    def work(self, seconds):
        """Has every rank run a kernel now and then. They do not communicate, so only probes can place their clocks."""
        end_s = time.monotonic() + seconds
        while time.monotonic() < end_s:
            self.asked_ns.append(time.monotonic_ns())
            for process in self.job:
                process.do("eager 1")
            time.sleep(0.05)

    def errors_ns(self, capture):
        """For each rank but the first, how far each kernel's corrected time is from the truth."""
        corrected, raw = (kernel_starts_ns(capture, *flags) for flags in ([], ["--raw-clocks"]))
        # Exports count from their first event. Rank 0 is never corrected, and its kernels ran just after being asked.
        rebased_ns = corrected[0][0] - raw[0][0]
        origin_ns = max(asked - start for asked, start in zip(self.asked_ns, corrected[0], strict=True))

        def true_offset_ns(rank, start_ns):
            drift_ns = (self.ppm[0] - self.ppm[rank]) * 1e-6 * (origin_ns + start_ns - self.epoch_ns)
            return (self.offsets_s[0] - self.offsets_s[rank]) * 10**9 + drift_ns

        return {
            rank: [
                abs(ours - own - rebased_ns - true_offset_ns(rank, ours))
                for ours, own in zip(corrected[rank], raw[rank], strict=True)
            ]
            for rank in range(1, len(self.nodes))
        }


def kernel_starts_ns(capture, *flags):
    starts = {}
    for event in json.loads(capture.export("json", *flags).read_text())["traceEvents"]:
        if event["ph"] == "X" and event.get("cat") == "kernel":
            starts.setdefault(event["args"]["rank"], []).append(round(event["ts"] * 1000))
    return {rank: sorted(each) for rank, each in starts.items()}


class TwoHosts:
    """Two hosts on loopback, each with half of a job's ranks. The second's clock is SHIFT_S ahead."""

    def __init__(self, cluster, ranks, env=None):
        require_namespaces("--time", tools=["unshare"])
        self.first, self.second = self.nodes = cluster.make(2)
        self.second.wrapper = ["unshare", "--time", "--monotonic", SHIFT_S, "--fork"]
        self.ranks = ranks
        self.folder = cluster.product.new_path("capture")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        self.env = {"NDTRACE_JOB": "job", "WORLD_SIZE": ranks, **rendezvous, **(env or {})}

    def _launcher(self, node, command):
        """Runs the command as each of the node's ranks, and fails if one does. They share its input."""
        first = self.nodes.index(node) * self.ranks // 2
        starts = [f'RANK={first + n} LOCAL_RANK={n} "$@" <&3 & p{n}=$!' for n in range(self.ranks // 2)]
        waits = [f"wait $p{n}" for n in range(self.ranks // 2)]
        return ["sh", "-ec", "; ".join(["exec 3<&0", *starts, *waits]), "sh", *command]

    def start_under_daemons(self, command):
        for node in self.nodes:
            node.launch()
        return [node.inject(self._launcher(node, command), self.env) for node in self.nodes]

    def wait_for_ranks(self, job):
        for node, process in zip(self.nodes, job):

            def known():
                return sum(each["processes"] for each in node.poll("jobs")["jobs"]) == self.ranks // 2

            process.wait_for(known, f"the ranks of {node.name}")

    def start_under_runs(self, command):
        """Both record into `folder`, with no daemon or certificate."""
        return [
            node.spawn([CLI, "run", "-o", self.folder, "--", *self._launcher(node, command)], self.env)
            for node in self.nodes
        ]

    def check(self, source, capture=None):
        """Checks the shift against the bounds, and the operations against both clocks. Returns the largest error."""
        capture = capture or Capture(self.first, self.folder)
        report = capture.report()
        assert [rank["rank"] for rank in report["ranks"]] == list(range(self.ranks))
        errors_ns = []
        for rank in report["ranks"]:
            clock, shifted = rank["clock"], rank["rank"] >= self.ranks // 2
            print(f"rank {rank['rank']}: {clock}")
            errors_ns.append(abs(clock["offset_ns"] + shifted * SHIFT_S * 10**9))
            assert clock["source"] == (source if shifted else "same host")
            assert errors_ns[-1] <= clock["bound_ns"]
        assert report["quality"]["matched_operations"] > 0
        assert report["quality"]["impossible_operations"] == 0
        assert capture.report("--raw-clocks")["quality"]["impossible_operations"] > 0
        return max(errors_ns)
