"""Command lines of the jobs in tests/gpu/jobs."""

import contextlib
import fcntl
import glob
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from harness.processes import wait_until
from harness.product import ROOT

JOBS = ROOT / "tests/gpu/jobs"
WITH_MPS = ROOT / "deploy/example/with-mps.sh"
NSYS = shutil.which("nsys") or next(iter(glob.glob("/opt/nvidia/nsight-compute/*/host/target-linux-x64/nsys")), None)


def kernels_program():
    assert "NDTRACE_GPU_PROGRAMS" in os.environ, "run these tests with tests/gpu/run.sh"
    return Path(os.environ["NDTRACE_GPU_PROGRAMS"]) / "kernels"


def master_port():
    # Below the ephemeral ports, one of which NCCL could take before the job listens.
    return random.SystemRandom().randrange(20_000, 32_000)


def as_flags(options):
    """True stands for a flag without a value."""
    return ["--" + name.replace("_", "-") + ("" if value is True else f"={value}") for name, value in options.items()]


def torchrun(ranks, script, *arguments):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={master_port()}"]
    return [sys.executable, *launcher, *rendezvous, "--", JOBS / script, *arguments]


def training(pp=1, dp=1, tp=1, **options):
    """The command of jobs/train.py. Keywords are its flags."""
    flags = as_flags({"pp": pp, "dp": dp, "tp": tp, **options})
    ranks = pp * dp * tp
    return torchrun(ranks, "train.py", *flags) if ranks > 1 else [sys.executable, JOBS / "train.py", *flags]


class Training:
    """A running jobs/train.py, steered through its control folder."""

    def __init__(self, product, traced=True, env=None, wrapper=(), **options):
        self.ranks = rank_count(options)
        self._control = product.new_path("control")
        self._control.mkdir()
        command = [*wrapper, *training(control=self._control, **options)]
        self.process = (product.inject if traced else product.spawn)(command, env)

    def steps_done(self):
        files = [self._control / f"progress.{rank}" for rank in range(self.ranks)]
        return min(file.stat().st_size if file.exists() else 0 for file in files)

    def wait_for_steps(self, count):
        self.process.wait_for(lambda: self.steps_done() >= count, f"{count} steps")

    def advance(self, count):
        self.wait_for_steps(self.steps_done() + count)

    def resume(self, step):
        (self._control / f"resume.{step}").touch()

    def plant(self, kind="", rank=""):
        """Plants a fault from the next step on. With no arguments, it ends one."""
        (self._control / "fault.new").write_text(f"{kind} {rank}")
        (self._control / "fault.new").rename(self._control / "fault")

    def replay_graph(self, wanted):
        """Returns once a step has done as wanted."""
        file = self._control / "replay"
        file.touch() if wanted else file.unlink(missing_ok=True)
        self.advance(2)

    def stop(self):
        (self._control / "stop").touch()

    def finish(self):
        self.stop()
        self.process.succeed()


@contextlib.contextmanager
def training_in_turn(product, **options):
    """For tests marked `turns`: their jobs warm up side by side, and then each has the GPU to itself."""
    with kernels_program().with_name("turns").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        job = Training(product, pause_at=5, **options)
        job.wait_for_steps(5)
        fcntl.flock(lock, fcntl.LOCK_EX)
        job.resume(5)
        try:
            yield job
        finally:
            job.stop()
    job.process.succeed()


def rank_count(options):
    return options.get("pp", 1) * options.get("dp", 1) * options.get("tp", 1)


class TimedJob:
    """A job that obeys jobs/commands.py. Under MPS its ranks get equal shares of the GPU, or `shares` of those."""

    def __init__(self, product, name, script, options, traced=True, shares=None, env=None):
        self._product, self.name, self.processes = product, name, []
        count = rank_count(options)
        common = {"NDTRACE_JOB": name, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master_port(), "WORLD_SIZE": count}
        common.update(LOCAL_RANK=0, LOCAL_WORLD_SIZE=1, OMP_NUM_THREADS=1, HF_HUB_OFFLINE=1, **(env or {}))
        for rank in range(count):
            percent = round(96 // count * (shares or {}).get(rank, 1))
            own = {**common, "RANK": rank, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": percent}
            command = [sys.executable, JOBS / script, *as_flags(options)]
            self.processes.append((product.inject if traced else product.spawn)(command, own))

    def begin(self, steps, by_rank=None):
        """`by_rank` has further keys of some ranks' commands."""
        for rank, process in enumerate(self.processes):
            process.send(json.dumps({"steps": steps, **(by_rank or {}).get(rank, {})}))

    def times_s(self):
        """Waits for the steps, and returns rank 0's times."""

        def all_answered():
            for process in self.processes:
                assert process.exit_code is None, process.describe()
            return all(process.has_answered() for process in self.processes)

        wait_until(all_answered, f"the steps of {self.name}")
        return json.loads(self.processes[0].answers()[-1])

    def run(self, steps, by_rank=None):
        self.begin(steps, by_rank)
        return self.times_s()

    def record(self, steps, by_rank=None):
        """Like run(), and also returns a capture of those steps."""
        self._product.start(len(self.processes), "--job", self.name)
        times_s = self.run(steps, by_rank)
        return times_s, self._product.stop("--job", self.name)

    def end_input(self):
        """The ranks then end by themselves, which unlike a kill cannot harm MPS's other clients."""
        for process in self.processes:
            process.end_input()

    def finish(self):
        self.end_input()
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s=2)
            process.kill()
