"""One test's private installation of ndtrace."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

from harness.processes import Process

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("NDTRACE_BUILD", ROOT / "build")).resolve()
DEPS = Path(os.environ.get("NDTRACE_DEPS", ROOT / ".deps")).resolve()
AGENT = BUILD / "lib/libagent.so"
DAEMON = BUILD / "bin/ndtraced"
CLI = BUILD / "bin/ndtrace-cli"

# Settings of whatever runs the tests must not name, rank or trace their jobs.
FOREIGN_SETTINGS = ("NDTRACE_", "SLURM_", "TORCHELASTIC_", "MASTER_", "OMPI_", "RANK", "WORLD_SIZE", "LOCAL_RANK")
FOREIGN_SETTINGS += ("CUDA_INJECTION", "NVTX_INJECTION", "NCCL_PROFILER")


class Capture:
    def __init__(self, product, path):
        self._product = product
        self.path = Path(path)

    def report(self, *flags):
        return self._product.json("report", self.path, *flags)

    def export(self, form, *flags):
        path = self._product.new_path("export", {"json": ".json", "perfetto": ".pftrace"}[form])
        self._product.cli("export", self.path, "-o", path, "--format", form, *flags).succeed()
        return path

    def slices(self, *categories):
        """The exported slices of these categories by rank, each rank's in order of time."""
        by_rank = {}
        events = json.loads(self.export("json").read_text())["traceEvents"]
        for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"]):
            if event.get("cat") in categories:
                by_rank.setdefault(event["args"]["rank"], []).append(event)
        return by_rank


class Product:
    """Owns every process that it starts, and kills those that are left when it closes."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self._numbers = itertools.count()
        # A Unix socket's path is limited to 107 bytes, so this cannot lie under the test's folder.
        self.scratch = Path(tempfile.mkdtemp(prefix="ndtrace-test-", dir="/tmp"))
        self.state = self.scratch / "state"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_SETTINGS)}
        self.env.update(
            NDTRACE_RUNTIME_DIR=self.scratch / "run",
            NDTRACE_STATE_DIR=self.state,
            NDTRACE_METRICS_LISTEN="off",
            NDTRACE_MIN_FREE_MIB=0,
        )

    def close(self):
        for process in reversed(self.processes):
            process.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def new_path(self, name, suffix=""):
        return self.folder / f"{next(self._numbers)}-{name}{suffix}"

    def spawn(self, command, env=None, **options):
        settings = {name: str(value) for name, value in {**self.env, **(env or {})}.items() if value is not None}
        process = Process(command, self.new_path(Path(command[0]).name), settings, **{"cwd": self.folder, **options})
        self.processes.append(process)
        return process

    def inject(self, command, env=None, **options):
        """Starts a job with the one variable that ndtrace needs."""
        return self.spawn(command, {"CUDA_INJECTION64_PATH": AGENT, **(env or {})}, **options)

    def daemon(self, *flags, env=None):
        daemon = self.spawn([DAEMON, *flags], env)
        daemon.wait_for(lambda: self.poll("jobs"), "the daemon to answer")
        return daemon

    def cli(self, *arguments, env=None, **options):
        process = self.spawn([CLI, *arguments], env, **options)
        process.wait()
        return process

    def json(self, *arguments, **options):
        process = self.cli(*arguments, "--json", **options).succeed()
        return json.loads(process.stdout)

    def poll(self, *arguments):
        """A command's JSON, or None if it fails. It is left out of a failure's output."""
        process = self.cli(*arguments, "--json")
        self.processes.remove(process)
        return json.loads(process.stdout) if process.exit_code == 0 else None

    def ranks(self, *flags):
        return (self.poll("status", *flags) or {"ranks": []})["ranks"]

    def wait_for_ranks(self, job, count, *flags):
        def ready():
            return sum(rank["state"] in ("watching", "stopped", "recording") for rank in self.ranks(*flags)) == count

        job.wait_for(ready, f"{count} ranks to reach the daemon")

    def detach_outcomes(self, *flags):
        """Each rank's `detach` in `status`, or None while one is still to come."""
        outcomes = [rank["detach"] for rank in self.ranks(*flags)]
        return outcomes if all(each and each["state"] != "waiting" for each in outcomes) else None

    def start(self, ranks, *flags):
        answer = self.json("start", *flags)
        assert (answer["answered"], answer["failed"]) == (ranks, [])
        return answer

    def stop(self, *flags):
        return Capture(self, self.json("stop", "-o", self.new_path("capture"), *flags)["capture"])

    def run(self, command, *flags, env=None, exit_code=0):
        """Records a whole job with `ndtrace-cli run`. Returns the capture and the process."""
        path = self.new_path("capture")
        process = self.cli("run", "-o", path, *flags, "--", *command, env=env)
        assert process.exit_code == exit_code, process.describe()
        return Capture(self, path), process

    def spooled(self):
        """The daemon's own copy of its only recording."""
        (part,) = self.state.rglob("part-*")
        return Capture(self, part.parent)


def kernel_counts(rank):
    """Maps the bare names of a report's top kernels to how often they ran."""
    return {kernel["name"].partition("(")[0]: kernel["count"] for kernel in rank["top_kernels"]}


def assert_complete(report, ranks, absent=()):
    """`absent` are the ranks that communicators imply, and that the test never started."""
    assert [rank["rank"] for rank in report["ranks"]] == list(range(ranks))
    assert report["quality"]["missing_ranks"] == list(absent)
    assert report["quality"]["lost_records"] == 0, [rank["losses"] for rank in report["ranks"]]
    for rank in report["ranks"]:
        assert rank["kernels"] > 0, rank
        assert (rank["unfinished"], rank["unattributed_kernels"]) == (0, 0), rank
        for kind, tally in rank["records"].items():
            assert tally["produced"] == tally["stored"], (rank["rank"], kind, tally)


def assert_warns(report, words):
    assert any(words in warning for warning in report["quality"]["warnings"]), report["quality"]["warnings"]


def assert_overflow_is_counted(report, kernels_launched):
    (rank,) = report["ranks"]
    for kind, tally in rank["records"].items():
        assert tally["produced"] == tally["stored"] + tally["lost"], (kind, tally)
    activity = rank["records"]["activity"]
    assert activity["lost"] > 0
    assert activity["produced"] == kernels_launched
    assert activity["stored"] == rank["kernels"]
    lost = sum(tally["lost"] for tally in rank["records"].values())
    assert report["quality"]["lost_records"] == sum(rank["losses"].values()) == lost
