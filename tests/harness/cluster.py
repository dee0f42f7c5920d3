"""Several daemons that know each other, on loopback addresses or in network namespaces of their own."""

import random
import shutil
import socket
import subprocess

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB
from harness.product import DAEMON, ROOT, Product

MAKE_CERTIFICATES = ROOT / "deploy/make-certificates.sh"


def require_namespaces(*kinds, tools=("unshare", "nsenter", "ip")):
    """Skips the test unless `unshare` can make namespaces of these kinds, such as "--net"."""
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    attempt = subprocess.run(["unshare", *kinds, "--fork", "true"], capture_output=True, text=True)
    if attempt.returncode != 0:
        pytest.skip(f"namespaces cannot be made here: {attempt.stderr.strip()}")


def launch_kernels(job):
    """Each rank launches ten more than its number."""
    for rank, process in enumerate(job):
        process.do(f"eager {10 + rank}")


def kernels_of(report):
    return {rank["rank"]: rank["kernels"] for rank in report["ranks"]}


def hosts_of(report):
    return [rank["host"] for rank in report["ranks"]]


def warnings_of(report):
    return "\n".join(report["quality"]["warnings"])


class Node(Product):
    """One host. Whatever it spawns runs in its namespaces, under `wrapper`."""

    def __init__(self, cluster, name, ip):
        (cluster.product.folder / name).mkdir()
        super().__init__(cluster.product.folder / name)
        self.processes = cluster.product.processes
        self.cluster, self.name, self.ip = cluster, name, ip
        self.address = f"{ip}:{cluster.port}"
        self.wrapper = []
        self.ndtraced = None

    def spawn(self, command, env=None, **options):
        return super().spawn([*self.wrapper, *command], env, **options)

    def isolate(self, net, clock_offset_s):
        """Makes its namespaces, which a process holds until the test ends, and returns that process."""
        kinds = ["--net"] * net + ["--time"] * (clock_offset_s is not None)
        require_namespaces(*kinds)
        offset = [] if clock_offset_s is None else ["--monotonic", clock_offset_s]
        holder = self.spawn(["unshare", *kinds, *offset, "sh", "-c", "echo ready; exec cat"])
        holder.wait_for(lambda: holder.stdout, "the namespaces")
        files = {"--net": "net", "--time": "time_for_children"}
        self.wrapper = ["nsenter", *(f"{kind}=/proc/{holder.pid}/ns/{files[kind]}" for kind in kinds), "--no-fork"]
        return holder

    def link(self, up):
        """Connects or cuts off a node that has a network namespace. Packets for it then vanish."""
        self.cluster.switch.spawn(
            ["ip", "link", "set", self.name, "master" if up else "nomaster", *["br0"] * up]
        ).succeed()

    def launch(self, *flags, wrapper=(), env=None, **settings):
        """Starts its daemon. `settings` replace the cluster's flags; None leaves one out."""
        settings = {
            "host_name": self.name,
            "peer_listen": self.address,
            "peers": ",".join(node.address for node in self.cluster.nodes),
            "certificates": self.cluster.certificates / self.name,
            **settings,
        }
        named = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]
        self.ndtraced = self.spawn([*wrapper, DAEMON, *named, *flags], env)
        self.ndtraced.wait_for(lambda: self.poll("jobs"), "the daemon to answer")
        return self.ndtraced


class Cluster:
    """`nodes` are named node0, node1, ... With `net`, each has an eth0 on a bridge in the namespace of `switch`."""

    def __init__(self, product):
        self.product = product
        self.nodes = []
        self.switch = None
        self.certificates = product.folder / "certificates"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def close(self):
        for process in reversed(self.product.processes):
            process.kill()
        for node in filter(None, [*self.nodes, self.switch]):
            shutil.rmtree(node.scratch, ignore_errors=True)

    def make(self, count, net=False, clock_offsets_s=None):
        """Makes the nodes and their certificates. Those with a clock offset get a time namespace."""
        self.subnet = "10.77.0" if net else f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self.nodes = [Node(self, f"node{index}", f"{self.subnet}.{index + 1}") for index in range(count)]
        self.product.spawn([MAKE_CERTIFICATES, self.certificates, *(node.name for node in self.nodes)]).succeed()
        if net:
            self.switch = Node(self, "switch", None)
            self.switch.isolate(True, None)
            self._ip(self.switch, "link add br0 type bridge", "link set br0 up")
        for node, offset_s in zip(self.nodes, clock_offsets_s or [None] * count):
            holder = node.isolate(net, offset_s) if net or offset_s is not None else None
            if net:
                pair = f"link add {node.name} type veth peer name eth0 netns {holder.pid}"
                self._ip(self.switch, pair, f"link set {node.name} master br0 up")
                self._ip(node, f"address add {node.ip}/24 dev eth0", "link set eth0 up", "link set lo up")
        return self.nodes

    def start(self, count, *flags, **options):
        """Makes the nodes, and starts a daemon on each."""
        for node in self.make(count, **options):
            node.launch(*flags)
        return self.nodes

    def start_job(self, ranks_each=1, name="job", nodes=None, env=None):
        """Spreads a fake job over the nodes, and returns its processes by rank once the daemons know them."""
        nodes = nodes or self.nodes
        common = {**FAKE_ENV, "NDTRACE_JOB": name, "WORLD_SIZE": len(nodes) * ranks_each, **(env or {})}
        places = [node for node in nodes for _ in range(ranks_each)]
        job = [node.inject([FAKE_JOB], {"RANK": rank, **common}) for rank, node in enumerate(places)]

        def known(node):
            return sum(j["processes"] for j in node.poll("jobs")["jobs"] if j["job"] == name and j["alive"])

        for node, process in zip(nodes, job[::ranks_each]):
            process.wait_for(lambda: known(node) == ranks_each, f"the ranks of {node.name}")
        return job

    @staticmethod
    def _ip(node, *commands):
        batch = node.spawn(["ip", "-batch", "-"])
        batch.send(*commands)
        batch.succeed()
