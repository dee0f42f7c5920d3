"""Times `report` on the digests of large simulated jobs, each with one slow GPU.

Usage: PYTHONPATH=tests /usr/bin/python3 tests/bench/scale.py [--runs N] [--folder DIR] [--beside CLI] [--cold]
       [RANKS...]
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness.cost import COLUMNS, cost_of, median_cost
from harness.product import BUILD, CLI

# The largest job's digests take 24 GB. Of its replicas 16 are simulated, and the others are copies of those.
MESHES = {
    400: ["--pp=5", "--dp=10"],
    4096: ["--pp=8", "--dp=64"],
    100032: ["--pp=8", "--dp=1563", "--simulated_dp=16"],
}
JOB = "--tp=8 --sharding=zero1 --microbatches=16 --layers=7 --kernels_per_layer=14 --steps=10".split()
SLOW_RANK = 123


def make_capture(folder, ranks):
    capture = folder / f"{ranks}-ranks"
    if not capture.exists():
        flags = [*MESHES[ranks], *JOB, "--fault=slow_gpu", f"--fault_rank={SLOW_RANK}", "--clock_offset_ns=1000000"]
        subprocess.run([BUILD / "tests/bin/ndtrace-sim", *flags, capture], stdout=subprocess.DEVNULL, check=True)
    return capture


def cost_of_report(cli, capture, output, cold):
    for path in filter(Path.is_file, capture.rglob("*") if cold else []):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return cost_of([cli, "report", capture, "--json"], output)


def print_costs(name, output, costs):
    walls = [each.wall_s for each in costs]
    report = json.loads(output.read_text())
    finding = report["findings"][0]
    assert finding["ranks"] == [SLOW_RANK], report["verdict"]
    print(f"{len(report['ranks']):,} | {name} | {median_cost(costs)} | {min(walls):.2f} to {max(walls):.2f}", end=" | ")
    print(finding["saving"], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[400, 4096], help=f"of {list(MESHES)}")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the captures, which take several minutes to make")
    parser.add_argument("--beside", type=Path, help="another build's ndtrace-cli, which takes turns with this one")
    parser.add_argument("--cold", action="store_true", help="drops the capture from the page cache before each run")
    args = parser.parse_args()
    programs = [CLI, *filter(None, [args.beside])]
    print(f"ranks | program | {COLUMNS} | range of wall, s | saving")
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in args.ranks:
            capture = make_capture(args.folder or Path(scratch), ranks)
            outputs = [Path(scratch, f"report-{number}.json") for number in range(len(programs))]
            turns = list(zip(programs, outputs))
            rounds = [[cost_of_report(cli, capture, out, args.cold) for cli, out in turns] for _ in range(args.runs)]
            for (cli, output), costs in zip(turns, zip(*rounds)):
                print_costs(cli, output, costs)


if __name__ == "__main__":
    main()
