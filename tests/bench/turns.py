"""Measures ndtrace's cost on a GPU whose host is busy, where gpu.py's figures would drown in noise.

Other tenants change a core's speed by half within a tenth of a second. So two processes of gpt2.py take turns on one
core, several times a step, and meet the same speeds.

Usage: PYTHONPATH=tests python3 tests/bench/turns.py [--seconds N] [--copies N]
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
from statistics import mean, variance

from gpu import Trainer
from harness.product import Product

ARMS = ("ndtrace", "bare CUPTI", "untraced")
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
    """For each pair, the percentages by which ours is slower. Each is of both orders: the first warms the caches."""
    # Rare costs count where the host sets the pace. Where the GPU does, a late host only hides them.
    typical = mean if workload == "launch-bound" else min
    by_pair, deadline = [[] for _ in ours], time.monotonic() + seconds
    for one, other, percents in itertools.cycle(zip(ours, theirs, by_pair)):
        if time.monotonic() > deadline and len(percents) >= 2:
            return by_pair
        one_s, other_s = take_turns(one, other, workload)
        other_again_s, one_again_s = take_turns(other, one, workload)
        percents.append(100 * (typical(one_s + one_again_s) / typical(other_s + other_again_s) - 1))


def show(name, now, before, scale=1):
    """Prints and returns the mean change. Two untraced processes can differ by a point or two, which this takes out."""
    changes = [scale * (mean(one) - mean(other)) for one, other in zip(now, before)]
    error = scale * math.sqrt(sum(variance(each) / len(each) for each in now + before)) / len(now)
    print(f"{name} | {mean(changes):+.2f} | {error:.2f} |", *(f"{each:+.2f}" for each in changes), flush=True)
    return mean(changes)


def switch(trainers, verb, detach=False):
    for trainer in trainers:
        trainer.switch(verb, detach)


def sample_for_a_period(ours, untraced):
    """The job has the core for half of the period, so its pauses count double."""
    with ThreadPoolExecutor(1) as pool:
        percents = pool.submit(compare, [ours], [untraced], PERIOD_S - 3)
        ours.product.json("start", "--job", ours.name, "--steps=3", f"--every={PERIOD_S}s", "--detach")
    ours.wait_until_detached()
    ours.product.stop("--job", ours.name)
    return percents.result()


def launch_bound(ours, bare, untraced, seconds):
    watching = compare(ours, untraced, seconds)
    ours_to_bare, bare_to_untraced = compare(ours, bare, seconds), compare(bare, untraced, seconds / 4)
    show("launch-bound, watching, against other processes", watching, [[0, 0]] * len(ours))

    # These come first, since a recording without --detach rules it out for later ones.
    switch(ours, "start", detach=True)
    switch(ours, "stop")
    show("launch-bound, after stop with --detach", compare(ours, untraced, seconds), watching)
    show("launch-bound, 3 steps a minute with --detach", sample_for_a_period(ours[0], untraced[0]), watching[:1])

    switch(ours + bare, "start")
    floor = show("launch-bound, bare CUPTI", compare(bare, untraced, seconds / 4), bare_to_untraced)
    show("launch-bound, recording, over bare CUPTI", compare(ours, bare, seconds), ours_to_bare, 1 + floor / 100)
    switch(ours + bare, "stop")
    assert all(trainer.capture.report()["quality"]["lost_records"] == 0 for trainer in ours)
    show("launch-bound, after stop", compare(ours, untraced, seconds / 4), watching)


def gpu_bound(ours, bare, untraced, seconds):
    for name, traced in ("bare CUPTI", bare), ("recording", ours):
        before = compare(traced, untraced, seconds / 2, "gpu-bound")
        switch(traced, "start")
        show(f"GPU-bound, {name}", compare(traced, untraced, seconds / 2, "gpu-bound"), before)
        switch(traced, "stop")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each of the main comparisons")
    parser.add_argument("--copies", type=int, default=3, help="processes for each tool")
    args = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        product = Product(Path(scratch))
        try:
            product.daemon()
            arms = [[Trainer(product, arm, copy) for copy in range(args.copies)] for arm in ARMS]
            for trainer in itertools.chain(*arms):
                trainer.job.do("launch-bound 5")
            print("% of an untraced step | mean | its standard error | by pair")
            launch_bound(*arms, args.seconds)
            gpu_bound(*arms, args.seconds)
        finally:
            product.close()


if __name__ == "__main__":
    main()
