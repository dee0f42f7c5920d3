"""Measures what ndtrace and its peers cost a job on a GPU. It needs nvcc, PyTorch and a build with the tests.

Usage: PYTHONPATH=tests python3 tests/bench/gpu.py [--copies N] [--rounds N] [--beside AGENT] [PART...]
"""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

from harness.gpu import NSYS
from harness.product import AGENT, BUILD, ROOT, Product

BENCH = ROOT / "tests/bench"
BARE = BUILD / "tests/bin/libbare-cupti.so"
TOOLS = ["untraced", "bare CUPTI", "ndtrace", "ndtrace, detach", "torch.profiler", "nsys"]
WORKLOADS = ("gpu-bound", "padded", "launch-bound")


def spread(values, form="+.1f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


class Trainer:
    """One process of gpt2.py under one tool."""

    def __init__(self, product, arm, copy):
        self.product, self.arm, self.name = product, arm, f"{arm}-{copy}".replace(", ", "-")
        self.times, self.pauses_ms = {}, {}
        command = [sys.executable, BENCH / "gpt2.py", BARE]
        if arm == "nsys":
            nsys = [NSYS, "profile", "-t", "cuda", "--sample=none", "--cpuctxsw=none", "-o", self.name]
            # The job reads this shell's input, whatever nsys does with its own.
            shell = f'{shlex.join(nsys)} sh -c \'exec "$@" <"$0"\' /proc/$$/fd/0 "$@"; true'
            command = ["sh", "-c", shell, "sh", *command]
        self.job = (product.inject if arm.startswith("ndtrace") else product.spawn)(command, {"NDTRACE_JOB": self.name})

    def measure(self, workload, phase, steps):
        self.times.setdefault((workload, phase), []).append(json.loads(self.job.do(f"{workload} {steps}")))

    def wait_until_detached(self):
        (outcome,) = self.job.wait_for(lambda: self.product.detach_outcomes("--job", self.name), "CUPTI to go")
        assert outcome["state"] == "done", outcome

    def switch(self, verb, detach=False):
        """`verb` is start or stop."""
        if self.arm == "bare CUPTI":
            self.job.do(f"call Bare{verb.title()}")
        elif self.arm == "torch.profiler":
            self.job.do(f"profiler-{verb}")
        elif self.arm in ("ndtrace", "ndtrace, detach"):
            self.job.send("until-told")
            if verb == "start":
                self.detaches = detach or "detach" in self.arm
                self.product.start(1, "--job", self.name, *["--detach"] * self.detaches)
            else:
                self.capture = self.product.stop("--job", self.name)
                if self.detaches:
                    self.wait_until_detached()
            self.job.do("launch-bound 3")
            times = [each for answer in self.job.answers()[-2:] for each in json.loads(answer)]
            self.pauses_ms.setdefault(verb, []).append(1000 * (max(times) - median(times)))


def print_overheads(trainers, name, typical):
    """Each process against itself before, less the drift of the untraced ones. Two arms have no such before."""
    arms = {arm: [each for each in trainers if each.arm == arm] for arm in dict.fromkeys(t.arm for t in trainers)}

    def step_s(trainer, workload, phase):
        return typical(sum(trainer.times[workload, phase], []))

    def paired(arm, workload, phase):
        def ratios(of):
            return [step_s(each, workload, phase) / step_s(each, workload, "before") for each in arms[of]]

        return spread([100 * (ratio / mean(ratios("untraced")) - 1) for ratio in ratios(arm)])

    def unpaired(arm, workload):
        plain = median(
            step_s(each, workload, "before") for each in trainers if not each.arm.startswith(("ndtrace", "nsys"))
        )
        return spread([100 * (step_s(each, workload, "before") / plain - 1) for each in arms[arm]])

    print(f"{name} step, % | GPU-bound | padded | launch-bound | launch-bound, after stopping")
    for arm in (arm for arm in arms if arm != "nsys"):
        cases = [*((workload, "during") for workload in WORKLOADS), ("launch-bound", "after")]
        print(arm, *(paired(arm, *case) for case in cases), sep=" | ")
    for arm in (arm for arm in ("untraced", "ndtrace", "nsys") if arm in arms):
        label = {"ndtrace": "ndtrace, watching"}.get(arm, arm)
        print(f"{label}, against other processes", *(unpaired(arm, workload) for workload in WORKLOADS), sep=" | ")
    steps_ms = [1000 * step_s(arms["untraced"][0], workload, "before") for workload in WORKLOADS]
    print("untraced step, ms", *(f"{each:.1f}" for each in steps_ms), sep=" | ", flush=True)


def training(product, args):
    arms = [arm for arm in TOOLS if arm not in args.without and (NSYS or arm != "nsys")]
    trainers = [Trainer(product, arm, copy) for copy in range(args.copies) for arm in arms]
    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(lambda trainer: trainer.job.do("launch-bound 5"), trainers))
    for phase, then in ("before", "start"), ("during", "stop"), ("after", None):
        measured = [each for each in trainers if each.arm != "nsys" or phase == "before"]
        for turn in range(args.rounds):
            for trainer in measured[:: (-1) ** turn]:
                trainer.measure("launch-bound", phase, 6)
        for workload, trainer in itertools.product(WORKLOADS[:2], measured if then else []):
            trainer.measure(workload, phase, 5)
        for trainer in measured if then else []:
            trainer.switch(then)
    print_overheads(trainers, "median", median)
    # Other tenants of the host only ever add time, so this says more where the untraced medians differ.
    print_overheads(trainers, "fastest", min)
    (args.keep / "steps.json").write_text(
        json.dumps({t.name: {str(k): v for k, v in t.times.items()} for t in trainers})
    )

    ours = [each for each in trainers if each.arm == "ndtrace"]
    sizes = []
    for trainer in ours:
        report = trainer.capture.report()
        assert report["quality"]["lost_records"] == 0
        size = sum(file.stat().st_size for file in trainer.capture.path.rglob("*") if file.is_file())
        sizes.append(size / report["ranks"][0]["kernels"])
        print(trainer.name, report["ranks"][0]["kernels"], "kernels;", report["quality"]["warnings"])
        trainer.switch("start")
        trainer.switch("stop")
    print("capture, bytes a kernel |", spread(sizes, ".1f"))
    for name, verb, which in ("first start", "start", 0), ("second start", "start", 1), ("stop", "stop", 0):
        print(f"longest step less the median at {name}, ms |", spread([t.pauses_ms[verb][which] for t in ours], ".0f"))


def sampling(product, _args):
    """One whole period of `--every`. These are means, since a median would leave the sampled steps out."""
    trainer = Trainer(product, "ndtrace", "sampling")
    trainer.job.do("launch-bound 50")

    def steps_s(seconds, *command):
        trainer.job.send("until-told")
        if command:
            product.json(*command)
        time.sleep(seconds)
        trainer.job.do("launch-bound 0")
        return json.loads(trainer.job.answers()[-2])

    before_s = mean(steps_s(6))
    sampled = steps_s(58, "start", "--steps=3", "--every=60s", "--detach")
    trainer.wait_until_detached()
    print(f"launch-bound, 3 steps a minute with --detach, % | {100 * (mean(sampled) / before_s - 1):+.1f}")
    tenth = len(sampled) // 10
    noise = [100 * (mean(sampled[i * tenth :][:tenth]) / before_s - 1) for i in range(1, 10)]
    print("each tenth of that minute but the first, which is the noise, % |", spread(noise), flush=True)


def compiled(product, source, *flags):
    program = product.scratch / source.stem
    subprocess.run(["nvcc", "-O2", "-std=c++17", "-arch=native", "-o", program, source, *flags], check=True)
    return program


def launches(product, _args):
    """Where the time of one launch goes."""

    def show(job, state):
        ns, samples = float(job.do("time")), json.loads(job.do("profile"))
        shares = {name: ns * count / sum(samples.values()) for name, count in samples.items()}
        print(
            state, f"{ns:.0f}", ", ".join(f"{name} {each:.0f}" for name, each in shares.items() if each >= 5), sep=" | "
        )

    print("an empty kernel's launch | ns | by library")
    program = compiled(product, BENCH / "launches.cu")
    job = product.spawn([program, BARE])
    show(job, "untraced")
    for state, calls in {
        "CUPTI subscribed to and left": ["Subscribe", "Unsubscribe"],
        "bare CUPTI": ["Start"],
        "bare CUPTI, stopped": ["Stop"],
    }.items():
        assert [job.do(f"call Bare{call}") for call in calls] == ["0"] * len(calls)
        show(job, state)
    job = product.inject([program], {"NDTRACE_JOB": "launches"})
    show(job, "ndtrace, watching")
    product.start(1, "--job", "launches")
    show(job, "ndtrace, recording")
    product.stop("--job", "launches")
    show(job, "ndtrace, stopped")


def finalize(product, _args):
    """What cuptiFinalize does to a job whose other threads go on, or are held back."""
    program = compiled(product, BENCH / "finalize.cu", "-lcupti")
    for options in "", "one-core", "one-core in-callback", "held":
        job = product.spawn([program, 10, *options.split()])
        job.wait()
        print(f"cuptiFinalize, {options or 'plain'} | {job.stdout.strip()}")


def graphs(product, _args):
    job = product.inject([compiled(product, ROOT / "tests/gpu/jobs/kernels.cu")], {"NDTRACE_JOB": "graphs"})
    job.do("flood 4")
    product.start(1, "--job", "graphs")
    kernels, began = 0, time.monotonic()
    while (seconds := time.monotonic() - began) < 30:
        job.do("flood 1000")
        kernels += 1_000_000
    report = product.stop("--job", "graphs").report()
    stored, lost = report["ranks"][0]["kernels"], report["quality"]["lost_records"]
    print(f"graph replay | {kernels:,.0f} kernels in {seconds:.1f} s | {stored:,} stored | {lost:,} lost")


def ledger(product, args):
    medians = {agent.resolve(): [] for agent in filter(None, [AGENT, args.beside])}
    for number, agent in enumerate(list(medians) * 9):
        run = product.spawn([BUILD / "tests/bin/ledger-cost", agent], {"NDTRACE_JOB": f"ledger-{number}"}).succeed()
        medians[agent].append(median(map(float, run.stdout.split())))
    for agent, times in medians.items():
        print("watching, ns an NCCL operation", agent, spread(times, ".0f"), sep=" | ")


PARTS = {part.__name__: part for part in (ledger, launches, finalize, graphs, training, sampling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--copies", type=int, default=3, help="processes for each tool")
    parser.add_argument("--without", action="append", default=[], choices=TOOLS[1:], help="a tool to leave out")
    parser.add_argument("--rounds", type=int, default=6, help="turns of six launch-bound steps, in each phase")
    parser.add_argument("--beside", type=Path, help="another build's libagent.so, which takes turns in `ledger`")
    parser.add_argument("--keep", type=Path, help="a folder for the captures, the logs and each step's time")
    args = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        args.keep = (args.keep or Path(scratch)).resolve()
        for part in args.parts or PARTS:
            (args.keep / part).mkdir(parents=True)
            product = Product(args.keep / part)
            try:
                product.daemon()
                PARTS[part](product, args)
            finally:
                product.close()


if __name__ == "__main__":
    main()
