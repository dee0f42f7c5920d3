"""Command lines of the jobs in tests/gpu/jobs."""

import contextlib
import fcntl
import os
import random
import sys
from pathlib import Path

from harness.product import ROOT

JOBS = ROOT / "tests/gpu/jobs"
WITH_MPS = ROOT / "deploy/example/with-mps.sh"


def kernels_program():
    assert "NDTRACE_GPU_PROGRAMS" in os.environ, "run these tests with tests/gpu/run.sh"
    return Path(os.environ["NDTRACE_GPU_PROGRAMS"]) / "kernels"


def torchrun(ranks, script, *arguments):
    # Below the ephemeral ports, one of which NCCL could take before torchrun listens.
    port = random.SystemRandom().randrange(20_000, 32_000)
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, *launcher, *rendezvous, "--", JOBS / script, *arguments]


def training(pp=1, dp=1, tp=1, **options):
    """The command of jobs/train.py. Keywords are its flags; True stands for a flag without a value."""
    flags = []
    for name, value in {"pp": pp, "dp": dp, "tp": tp, **options}.items():
        flags.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    ranks = pp * dp * tp
    return torchrun(ranks, "train.py", *flags) if ranks > 1 else [sys.executable, JOBS / "train.py", *flags]


class Training:
    """A running jobs/train.py, steered through its control folder."""

    def __init__(self, product, traced=True, env=None, wrapper=(), **options):
        self.ranks = options.get("pp", 1) * options.get("dp", 1) * options.get("tp", 1)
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
