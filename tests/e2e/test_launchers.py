"""A launcher that initialises CUDA, as torchrun does, is neither a rank nor a job."""

import sys

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB
from harness.product import assert_complete

LAUNCHER = """
import ctypes, os, subprocess, sys
ctypes.CDLL("libcuda.so.1").cuInit(0)
shared = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
workers = [
    subprocess.Popen([sys.argv[1]], env={**shared, "RANK": rank, "LOCAL_RANK": rank}, stdin=subprocess.PIPE, text=True)
    for rank in "01"
]
for line in sys.stdin:
    for worker in workers:
        print(line, end="", file=worker.stdin, flush=True)
"""


@pytest.mark.parametrize(
    "env",
    [{}, {"NDTRACE_JOB": "named"}, {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}],
    ids=["plain", "named", "slurm"],
)
def test_the_launcher_is_not_counted(product, env):
    product.daemon()
    launcher = product.inject([sys.executable, "-c", LAUNCHER, FAKE_JOB], {**FAKE_ENV, **env})
    launcher.wait_for(lambda: [rank["rank"] for rank in product.ranks()] == [0, 1], "both workers")
    assert len(product.json("jobs")["jobs"]) == 1
    product.start(2)
    launcher.send("eager 5")
    launcher.wait_for(lambda: launcher.stdout.count("done") == 2, "the kernels")
    assert_complete(product.stop().report(), ranks=2)
