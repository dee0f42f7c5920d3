"""Measures how often the report names a fault in a real PyTorch job, and how well it predicts the saving.

Usage: PYTHONPATH=tests deploy/example/with-mps.sh python3 tests/bench/accuracy.py record SET FOLDER [JOB...]
       PYTHONPATH=tests python3 tests/bench/accuracy.py score FOLDER

`record` needs a GPU, MPS, PyTorch and transformers. It runs each job without a fault, with each of its faults, and
without again, and writes the captures and expected.json. The true saving compares the mean step with a fault and
without, by the job's own clock. `score` runs anywhere. Rules may be fitted to the set "tuning", never to "held-out".
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from harness.gpu import TimedJob, rank_count
from harness.product import CLI, Product

RUN_S = 5.5  # About how long a run without a fault is timed.
MOST_PROCESSES = 40  # That start side by side. An MPS server takes 48.
BLAMING = ("slow_gpu", "slow_host", "slow_link")


@dataclass
class Share:
    """The rank has this part of the others' multiprocessors."""

    rank: int
    part: float
    finding = "slow_gpu"

    def __str__(self):
        return f"rank {self.rank} has {self.part:.0%} of an MPS share"


@dataclass
class Loader:
    """The rank's loader is so slow that a step takes about `factor` times as long."""

    rank: int
    factor: float
    finding = "slow_host"

    def __str__(self):
        return f"rank {self.rank} has a slow loader"

    def command(self, job, step_s, _steps):
        # Prefetching and queued kernels hide some of a loader's time, so try one that surely sets the pace.
        wanted_s = self.factor * step_s
        tried_s = mean(job.run(9, {self.rank: {"loader_s": 1.5 * step_s}})[-3:])
        return {"loader_s": max(1.5 * step_s - (tried_s - wanted_s), wanted_s - step_s)}


@dataclass
class Pauses:
    """The rank stands still in every `period`th step, for so long that the mean step is `factor` times as long."""

    rank: int
    factor: float
    period: int
    finding = "slow_host"

    def __str__(self):
        return f"rank {self.rank} pauses every {self.period} steps"

    def command(self, _job, step_s, steps):
        pause_s = (self.factor - 1) * self.period * step_s
        return {"pause_s": pause_s, "pause_before": list(range(self.period // 2 + 2, steps - 1, self.period))}


def transformer(*faults, **options):
    return "transformer.py", options, faults


def hugging_face(*faults, **options):
    return "hugging_face.py", options, faults


# fmt: off
SETS = {
    "tuning": {
        "ddp4": transformer(Share(2, 0.75), Loader(1, 1.3), Pauses(3, 1.25, 5),
                            dp=4, data_parallel="ddp", microbatches=2, sequences=12, workers=1),
        "fsdp4": transformer(Share(0, 0.75), Loader(3, 1.25), Pauses(1, 1.35, 7), dp=4, sequences=24, log_every=10),
        "pp4": transformer(Share(1, 0.75), Loader(0, 1.25), Pauses(2, 1.25, 4), pp=4, layers=2, microbatches=8),
        "trainer4": hugging_face(Share(3, 0.7), Loader(0, 1.25), Pauses(2, 1.2, 6),
                                 dp=4, microbatches=2, sequences=14, dtype="bfloat16", workers=1),
        "dp2-tp2": transformer(Share(1, 0.7), Loader(2, 1.2), dp=2, tp=2, layers=3, expansion=8, sequences=20),
    },
    "held-out": {
        "ddp8": transformer(Share(6, 0.67), Loader(3, 1.3), Pauses(0, 1.3, 8),
                            dp=8, data_parallel="ddp", hidden=384, layers=3, microbatches=3, sequences=8, bucket_mib=4),
        "pp2-fsdp2": transformer(Share(2, 0.67), Loader(1, 1.25), Pauses(3, 1.3, 6),
                                 pp=2, dp=2, schedule="gpipe", hidden=640, layers=2, microbatches=4, workers=1),
        "tp4": transformer(Share(3, 0.67), Loader(0, 1.2), Pauses(2, 1.25, 3),
                           tp=4, layers=2, expansion=24, sequences=8, length=1024),
        "qwen4": hugging_face(Share(1, 0.67), Loader(3, 1.3), Pauses(0, 1.35, 9),
                              dp=4, family="qwen2", hidden=384, layers=5, sequences=16, length=768),
        "fsdp4-bf16": transformer(Share(2, 0.62), Loader(0, 1.35), Pauses(1, 1.3, 4),
                                  dp=4, hidden=768, layers=5, sequences=40, length=2048, dtype="bfloat16", workers=1),
        "pp4-interleaved": transformer(Share(2, 0.67), Pauses(0, 1.25, 5),
                                       pp=4, schedule="interleaved", hidden=640, layers=1, microbatches=8, sequences=3),
    },
}
# fmt: on


class Recorder:
    def __init__(self, product, folder):
        self._product, self._folder = product, folder
        self._file = folder / "expected.json"
        self._expected = json.loads(self._file.read_text()) if self._file.exists() else {}

    def record(self, jobs):
        """The jobs start side by side. Then each is timed while the others wait for a command."""
        launches = {}
        for name, (script, options, faults) in jobs.items():
            shares = [{}] + [{fault.rank: fault.part} for fault in faults if isinstance(fault, Share)]
            launches[name] = [
                TimedJob(self._product, f"{name}-{i}", script, options, shares=each) for i, each in enumerate(shares)
            ]
            for job in launches[name]:
                job.begin(3)
        ready = [name for name in jobs if attempt(lambda: [job.times_s() for job in launches[name]])]
        for name in ready:
            attempt(lambda: self._record_job(name, *jobs[name], *launches[name]))
        everyone = [job for of_name in launches.values() for job in of_name]
        for job in everyone:
            job.end_input()
        for job in everyone:
            job.finish()

    def _record_job(self, name, script, options, faults, healthy, unequal=None):
        step_s = mean(healthy.run(7))
        steps = min(max(round(RUN_S / step_s), 24), 60)
        runs = {"healthy": (None, {}, *healthy.record(steps))}
        step_s = mean(runs["healthy"][2])
        for fault in faults:
            job = unequal if isinstance(fault, Share) else healthy
            command = {} if job is unequal else fault.command(job, step_s, steps)
            if not isinstance(fault, Loader):
                job.run(3)
            runs[type(fault).__name__.lower()] = (fault, command, *job.record(steps, {fault.rank: command}))
        healthy.run(4)
        runs["healthy-again"] = (None, {}, *healthy.record(steps))

        healthy_s = mean(runs["healthy"][2] + runs["healthy-again"][2])
        for run, (fault, command, times_s, capture) in runs.items():
            shutil.move(capture.path, self._folder / f"{name}-{run}")
            truth = {
                "input": f"{script} {options}: {fault or 'no fault'}",
                "job": name,
                "fault": fault and str(fault),
                "command": command,
                "mesh": {axis: options[axis] for axis in ("pp", "dp", "tp") if axis in options},
                "microbatches": options.get("microbatches", 1),
                "blamed": [fault.rank] if fault else [],
                "step_times_s": [round(time_s, 5) for time_s in times_s],
            }
            saving = round(1 - healthy_s / mean(times_s), 4)
            if fault:
                truth["first_finding"] = {"kind": fault.finding, "ranks": [fault.rank], "saving": saving}
            self._expected[f"{name}-{run}"] = truth
            print(f"{time.strftime('%X')} {name}-{run}: {steps} steps of {1000 * mean(times_s):.1f} ms, {saving:+.1%}")
        self._file.write_text(json.dumps(self._expected, indent=1))


def attempt(action):
    """Returns whether it succeeded. One job's failure must not cost the others' runs."""
    try:
        action()
    except (AssertionError, OSError, subprocess.TimeoutExpired):
        traceback.print_exc(limit=-1)
        return False
    return True


def record(args):
    args.folder.mkdir(parents=True, exist_ok=True)
    batches, processes = [{}], 0
    for name in args.jobs or SETS[args.set]:
        _, options, faults = job = SETS[args.set][name]
        needed = rank_count(options) * (1 + any(isinstance(fault, Share) for fault in faults))
        if processes + needed > MOST_PROCESSES:
            batches, processes = [*batches, {}], 0
        batches[-1][name] = job
        processes += needed
    with tempfile.TemporaryDirectory() as scratch:
        product = Product(Path(scratch))
        try:
            product.daemon()
            for batch in batches:
                Recorder(product, args.folder).record(batch)
        finally:
            product.close()


def describe(finding):
    return f"`{finding['kind']}`" + (f" on {', '.join(map(str, finding['ranks']))}" if finding["ranks"] else "")


def score(args):
    print("| job | fault | first finding | predicted saving | true saving | error, in points |\n" + "|---" * 6 + "|")
    named, errors, healthy, blamed = [], [], {}, []
    for name, truth in json.loads((args.folder / "expected.json").read_text()).items():
        answer = subprocess.run([CLI, "report", args.folder / name, "--json"], capture_output=True, check=True)
        findings = json.loads(answer.stdout)["findings"]
        if not truth["fault"]:
            healthy.setdefault(truth["job"], []).append(mean(truth["step_times_s"]))
            if wrong := [finding for finding in findings if finding["kind"] in BLAMING]:
                blamed.append(name)
                print(f"| {truth['job']} | none | **{describe(wrong[0])}** | | | |")
            continue
        right = truth["first_finding"]
        found = [f for f in findings if (f["kind"], f["ranks"]) == (right["kind"], right["ranks"])]
        named.append(bool(found) and found[0] is findings[0])
        first = describe(findings[0]) if findings else "none"
        saving = found[0]["saving"] if found else None
        error = None if saving is None else 100 * (saving - right["saving"])
        if right["saving"] > 0.1:
            errors.append(error)
        cells = [truth["job"], truth["fault"], first if named[-1] else f"**{first}**"]
        cells += ["-" if saving is None else f"{saving:.1%}", f"{right['saving']:.1%}"]
        print("|", " | ".join([*cells, "-" if error is None else f"{error:+.1f}"]), "|")

    known = [abs(error) for error in errors if error is not None]
    print(f"\nFaults named first: {sum(named)} of {len(named)}.")
    print(f"Healthy runs that blame a rank: {len(blamed)} of {sum(map(len, healthy.values()))}.")
    print(f"Savings within 4 points, of faults that cost over 10%: {sum(e <= 4 for e in known)} of {len(errors)}.")
    if known:
        print(f"The median error is {median(known):.1f} points, and the largest {max(known):.1f}.")
    apart = [max(means_s) / min(means_s) - 1 for means_s in healthy.values()]
    print(f"A job's two healthy runs differ by {median(apart):.1%} in the median, and by {max(apart):.1%} at most.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording, scoring = commands.add_parser("record"), commands.add_parser("score")
    recording.add_argument("set", choices=SETS)
    for command, action in ((recording, record), (scoring, score)):
        command.add_argument("folder", type=Path)
        command.set_defaults(action=action)
    recording.add_argument("jobs", nargs="*", help="default: all of the set")
    arguments = parser.parse_args()
    arguments.action(arguments)
