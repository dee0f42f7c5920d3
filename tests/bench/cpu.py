"""Measures the daemon and the CLI on simulated jobs. It needs a build with the tests.

Usage: PYTHONPATH=tests /usr/bin/python3 tests/bench/cpu.py [--runs N] [--kineto FOLDER] [PART...]
"""

import argparse
import gzip
import json
import os
import random
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import nsys, xplane
from harness.cost import cost_of
from harness.fakes import simulate
from harness.product import BUILD, CLI, Product
from harness.profiled_job import simulated_job

PROGRAMS = BUILD / "tests/bin"
# About 5,000 kernels and 500 operations a rank and step.
STEP = {"tp": 8, "sharding": "zero1", "microbatches": 16, "layers": 4, "kernels_per_layer": 26}


def spread(values, form=".2f"):
    values = list(values)
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_costs(name, costs):
    wall, peak = spread(cost.wall_s for cost in costs), max(cost.peak_mib for cost in costs)
    print(f"{name} | {wall} s | {median(cost.cpu_s for cost in costs):.2f} s of CPU | {peak:,.0f} MiB", flush=True)


def ingest(product, args):
    rates, peaks = [], []
    for _ in range(args.runs):
        daemon = product.daemon()
        address = product.scratch / "run/agent/agent.sock"
        agents = [product.spawn([PROGRAMS / "ingest-load", address, rank, 500]) for rank in range(8)]
        records = sum(int(agent.succeed().stdout) for agent in agents)
        ticks = sum(map(int, Path(f"/proc/{daemon.pid}/stat").read_text().split()[13:15]))
        peaks.append(int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) / 1024)
        rates.append(records / (ticks / os.sysconf("SC_CLK_TCK")) / 1e6)
        daemon.kill()
        report = product.spooled().report()
        assert sum(rank["records"]["activity"]["stored"] for rank in report["ranks"]) == records / 2
        shutil.rmtree(product.state)
    print(f"ingest from 8 agents | {spread(rates, '.1f')} million records a CPU second | {max(peaks):.0f} MiB")


def report(product, args):
    for steps in (25, 250, 2500) if args.large else (25, 250):
        capture = simulate(product, **STEP, steps=steps, segments=True)
        kernels = sum(rank["kernels"] for rank in capture.report()["ranks"])
        for source in ("digests", "records"):
            print_costs(
                f"report on {kernels:,} kernels of 8 ranks, from {source}",
                [cost_of([CLI, "report", capture.path]) for _ in range(args.runs)],
            )
            for digest in capture.path.rglob("*.digest"):
                digest.unlink()


def export(product, args):
    capture = simulate(product, **STEP, steps=125, segments=True)
    trace, summary = product.new_path("trace", ".pftrace"), product.new_path("summary")
    programs = {cli: [] for cli in filter(None, [CLI, args.beside])}
    for _ in range(args.runs):
        for cli, costs in programs.items():
            costs.append(cost_of([cli, "export", capture.path, "-o", trace, "--max-size=none", "--json"], summary))
            trace.unlink()
    slices = json.loads(summary.read_text())["slices"]
    for cli, costs in programs.items():
        print_costs(f"export of {slices:,} slices by {cli}", costs)
        print(f"export | {spread((slices / cost.wall_s / 1e6 for cost in costs), '.1f')} million slices a second")


def kineto(product, args):
    if args.kineto is None:
        return print("import | not measured: give --kineto a folder of one job's gzipped traces")
    plain = product.new_path("plain")
    plain.mkdir()
    for file in args.kineto.glob("*.json.gz"):
        (plain / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    load = "import json, sys, time\nt = time.time()\nfor f in sys.argv[1:]: json.load(open(f))\nprint(time.time() - t)"
    ours, pythons = [], []
    for _ in range(args.runs):
        capture = product.new_path("capture")
        ours.append(sum(cost_of([CLI, *words, capture]).wall_s for words in (["import", plain, "-o"], ["report"])))
        pythons.append(float(product.spawn([sys.executable, "-c", load, *plain.iterdir()]).succeed().stdout))
    mib = sum(file.stat().st_size for file in plain.iterdir()) / 2**20
    print(f"import and report of {mib:.0f} MiB | {spread(ours)} s | json.load {spread(pythons)} s", end=" | ")
    print(f"{spread((python / our for our, python in zip(ours, pythons)), '.1f')} times as fast")


def profiles(product, args):
    """Each file holds 8 ranks, and a step has 250 kernels on each, of which 5 communicate."""
    ranks = simulated_job(dp=4, tp=2, steps=4, kernels_per_layer=61)
    period_ns = ranks[0].steps[-1][1]

    def write_nsys(path, copies):
        with nsys.export(path) as export:
            for rank in ranks:
                export.add_rank(rank, 100 + rank.rank)
            export.repeat(copies, period_ns, correlations=1 << 14)

    def write_xplane(path, copies):
        xplane.write(path, xplane.planes_of_mesh(ranks, dp=4), copies=copies, period_ns=period_ns)

    for name, write in (("job.sqlite", write_nsys), ("job.xplane.pb", write_xplane)):
        path, summary = product.scratch / name, product.new_path("summary")
        write(path, 10)
        bytes_per_copy = path.stat().st_size / 10
        for megabytes in (args.megabytes / 10, args.megabytes):
            path.unlink()
            copies = max(1, round(megabytes * 1e6 / bytes_per_copy))
            write(path, copies)
            costs = []
            for _ in range(args.runs):
                costs.append(cost_of([CLI, "import", path, "-o", product.new_path("capture"), "--json"], summary))
            imported = json.loads(summary.read_text())["ranks"]
            assert [rank["kernels"] for rank in imported] == [copies * len(rank.kernels) for rank in ranks]
            kernels, operations = (sum(rank[key] for rank in imported) for key in ("kernels", "operations"))
            size = f"{path.stat().st_size / 1e6:,.0f} MB, {kernels:,} kernels, {operations:,} operations"
            print_costs(f"import of {name}: {size}", costs)
        path.unlink()


def hang(product, args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = product.spawn([PROGRAMS / "hung-cluster", product.scratch, f"127.{random.randrange(1, 255)}", port])
    culprit = int(cluster.wait_for(lambda: cluster.stdout, "the simulation"))
    cluster.wait_for(lambda: len(list(product.scratch.glob("*/control.sock"))) == 255, "the hosts")
    first = ["--runtime-dir", product.scratch / "0"]
    cluster.wait_for(lambda: product.json("hang", *first)["findings"], "the silence to count")
    times = []
    for _ in range(args.runs):
        began = time.monotonic()
        answer = product.json("hang", *first)
        times.append(time.monotonic() - began)
        assert [finding["ranks"] for finding in answer["findings"]] == [[culprit]], answer["findings"]
        assert (len(answer["failed_hosts"]), len(answer["quality"]["missing_ranks"])) == (1, 8)
    print(f"hang of 2,048 ranks on 256 hosts, one of them dead | {spread(times)} s")


PARTS = {part.__name__: part for part in (ingest, report, export, kineto, profiles, hang)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--kineto", type=Path, help="a folder of one job's Kineto traces, as *.json.gz")
    parser.add_argument("--megabytes", type=int, default=2000, help="the size of the larger profiles to import")
    parser.add_argument("--beside", type=Path, help="another build's ndtrace-cli, which exports in turns with this one")
    parser.add_argument("--large", action="store_true", help="also report on 100 million kernels")
    args = parser.parse_args()
    for part in args.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            product = Product(Path(scratch))
            try:
                PARTS[part](product, args)
            finally:
                product.close()


if __name__ == "__main__":
    main()
