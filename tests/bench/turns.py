"""Measures ndtrace's cost on a GPU whose host is busy, where gpu.py's figures would drown in noise.

Other tenants change a core's speed by half within a tenth of a second. So two processes of gpt2.py take turns on one
core, several times a step, and meet the same speeds.

Usage: PYTHONPATH=tests python3 tests/bench/turns.py [--seconds N] [--pairs N] [PART...]
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median, stdev

from gpu import Trainer
from harness.product import Product

STEPS = {"launch-bound": 10, "gpu-bound": 5}
PERIOD_S = 60


def take_turns(first, second, workload):
    """Each one's steps, in seconds."""
    pipes = [first.product.new_path("turn") for _ in range(2)]
    for pipe in pipes:
        os.mkfifo(pipe)
    with open(pipes[0], "r+b", buffering=0) as token:
        token.write(b".")
        first.job.send(f"turns {json.dumps([workload, STEPS[workload], *map(str, pipes)])}")
        second.job.send(f"turns {json.dumps([workload, STEPS[workload], *map(str, pipes[::-1])])}")
        return [json.loads(each.job.do()) for each in (first, second)]


def compare(ours, theirs, seconds, workload="launch-bound"):
    """The percentages by which ours are slower, and their step. Each is of both orders: the first warms the caches."""
    # Rare costs count where the host sets the pace. Where the GPU does, a late host only hides them.
    typical = mean if workload == "launch-bound" else min
    percents, steps_s, deadline = [], [], time.monotonic() + seconds
    for one, other in itertools.cycle(zip(ours, theirs)):
        if time.monotonic() > deadline and len(percents) >= 2 * len(ours):
            return percents, median(steps_s)
        one_s, other_s = take_turns(one, other, workload)
        other_again_s, one_again_s = take_turns(other, one, workload)
        percents.append(100 * (typical(one_s + one_again_s) / typical(other_s + other_again_s) - 1))
        steps_s += other_s + other_again_s


def show(name, comparison):
    percents, step_s = comparison
    error = stdev(percents) / math.sqrt(len(percents))
    figures = f"{mean(percents):+.2f} | {error:.2f} | {median(percents):+.2f} | {len(percents)} | {1000 * step_s:.1f}"
    print(name, figures, sep=" | ", flush=True)


def switch(trainers, verb, detach=False):
    for trainer in trainers:
        trainer.switch(verb, detach)


def detaching(arms, seconds):
    ours, untraced = arms["ndtrace"], arms["untraced"]
    show("launch-bound, watching, against untraced", compare(ours, untraced, seconds / 2))
    switch(ours, "start", detach=True)
    switch(ours, "stop")
    show("launch-bound, after stop with --detach, against untraced", compare(ours, untraced, seconds))


def sampling(arms, _seconds):
    """One whole period. The job has the core for half of it, so its pauses count double."""
    ours = arms["ndtrace"][0]
    with ThreadPoolExecutor(1) as pool:
        comparison = pool.submit(compare, [ours], arms["untraced"][:1], PERIOD_S - 3)
        ours.product.json("start", "--job", ours.name, "--steps=3", f"--every={PERIOD_S}s", "--detach")
    ours.wait_until_detached()
    ours.product.stop("--job", ours.name)
    show("launch-bound, 3 steps a minute with --detach, against untraced", comparison.result())
    print("its first seconds, %", *(f"{each:+.1f}" for each in comparison.result()[0][:6]), sep=" | ")


def recording(arms, seconds):
    ours, bare, untraced = arms["ndtrace"], arms["bare CUPTI"], arms["untraced"]
    switch(ours + bare, "start")
    show("launch-bound, bare CUPTI, against untraced", compare(bare, untraced, seconds / 4))
    show("launch-bound, recording, against bare CUPTI", compare(ours, bare, seconds))
    switch(ours + bare, "stop")
    assert all(trainer.capture.report()["quality"]["lost_records"] == 0 for trainer in ours)
    show("launch-bound, after stop, against untraced", compare(ours, untraced, seconds / 4))


def gpu_bound(arms, seconds):
    """Each pair against itself while stopped, since processes differ in where their tensors lie."""
    for arm in "bare CUPTI", "ndtrace":
        stopped, _ = compare(arms[arm], arms["untraced"], seconds / 2, "gpu-bound")
        switch(arms[arm], "start")
        during, step_s = compare(arms[arm], arms["untraced"], seconds / 2, "gpu-bound")
        switch(arms[arm], "stop")
        show(f"GPU-bound, {arm}, recording", ([one - other for one, other in zip(during, stopped)], step_s))


# In this order, since a recording without --detach rules it out for later ones.
PARTS = {part.__name__: part for part in (detaching, sampling, recording, gpu_bound)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--seconds", type=float, default=30, help="for each of the main comparisons")
    parser.add_argument("--pairs", type=int, default=3, help="processes for each tool")
    args = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        product = Product(Path(scratch))
        try:
            product.daemon()
            arms = {
                arm: [Trainer(product, arm, copy) for copy in range(args.pairs)]
                for arm in ("untraced", "bare CUPTI", "ndtrace")
            }
            for trainer in itertools.chain(*arms.values()):
                trainer.job.do("launch-bound 5")
            print("step time | mean, % | its standard error | median, % | comparisons | the other's step, ms")
            for name in sorted(args.parts or PARTS, key=list(PARTS).index):
                PARTS[name](arms, args.seconds)
        finally:
            product.close()


if __name__ == "__main__":
    main()
