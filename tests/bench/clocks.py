"""Measures the error of probed clocks against the truth, with real daemons and simulated drift. It needs root.

Usage: PYTHONPATH=tests /usr/bin/python3 tests/bench/clocks.py [--hosts N] [--seconds S]
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from harness.clocks import BAD_LINK, DriftingCluster
from harness.cluster import Cluster
from harness.product import Product


def measure(hosts, seconds, link):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        product = stack.enter_context(contextlib.closing(Product(folder)))
        drifting = DriftingCluster(stack.enter_context(contextlib.closing(Cluster(product))), hosts, link)
        coordinator = drifting.nodes[-1]
        coordinator.start(hosts)
        drifting.work(seconds)
        capture = coordinator.stop()
        bounds = [rank["clock"]["bound_ns"] for rank in capture.report()["ranks"]]
        by_rank = drifting.errors_ns(capture)
    errors = [error for each in by_rank.values() for error in each]
    outside = sum(error > bounds[rank] for rank, each in by_rank.items() for error in each)
    figures = [statistics.median(errors), statistics.quantiles(errors, n=100)[-1], max(errors), max(bounds)]
    return [*(f"{ns / 1000:,.1f}" for ns in figures), f"{outside} of {len(errors):,}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    print("link | median error, µs | 99th percentile | largest | widest bound | kernels outside their bound")
    for name, link in {"quiet": None, "bad": BAD_LINK}.items():
        print(name, *measure(args.hosts, args.seconds, link), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
