"""Times `report` on the host digests of simulated jobs of 400 and 4,096 ranks, each with one slow GPU.

Usage: PYTHONPATH=tests /usr/bin/python3 tests/bench/scale.py [--runs N] [--folder DIR]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from harness.cost import COLUMNS, cost_of, median_cost
from harness.product import BUILD, CLI

MESHES = {400: ["--pp=5", "--dp=10"], 4096: ["--pp=8", "--dp=64"]}
JOB = "--tp=8 --sharding=zero1 --microbatches=16 --layers=7 --kernels_per_layer=14 --steps=10".split()
SLOW_RANK = 123


def make_capture(folder, ranks):
    capture = folder / f"{ranks}-ranks"
    if not capture.exists():
        flags = [*MESHES[ranks], *JOB, "--fault=slow_gpu", f"--fault_rank={SLOW_RANK}", "--clock_offset_ns=1000000"]
        subprocess.run([BUILD / "tests/bin/ndtrace-sim", *flags, capture], stdout=subprocess.DEVNULL, check=True)
    return capture


def summarise(ranks, output, costs):
    cost, walls = median_cost(costs), [each.wall_s for each in costs]
    report = json.loads(output.read_text())
    assert report["findings"][0]["ranks"] == [SLOW_RANK], report["verdict"]
    rank_steps = len(report["ranks"]) * report["steps"]["count"]
    kernels = sum(rank["kernels"] for rank in report["ranks"]) / rank_steps
    operations = sum(rank["records"]["operation"]["stored"] for rank in report["ranks"]) / rank_steps
    print(f"{ranks:,} | {report['steps']['count']} | {kernels:,.0f} | {operations:,.0f} | {cost}", end=" | ")
    print(f"{min(walls):.2f} to {max(walls):.2f}")
    return cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the captures, which take several minutes to make")
    args = parser.parse_args()
    print(f"ranks | steps | kernels a rank and step | operations | {COLUMNS} | range of wall, s")
    with tempfile.TemporaryDirectory() as scratch:
        captures = {ranks: make_capture(args.folder or Path(scratch), ranks) for ranks in MESHES}
        costs = {ranks: [] for ranks in MESHES}
        # The sizes take turns, so that a change in the machine's speed meets both.
        for ranks in list(MESHES) * args.runs:
            costs[ranks].append(cost_of([CLI, "report", captures[ranks], "--json"], Path(scratch, str(ranks))))
        small, large = (summarise(ranks, Path(scratch, str(ranks)), costs[ranks]) for ranks in MESHES)
    print(f"ratio | | | | {' | '.join(f'{big / little:.1f}' for big, little in zip(large, small))}")


if __name__ == "__main__":
    main()
