"""Eight real ranks on two hosts, one with a shifted clock. tests/e2e/test_clocks.py does the same with fakes."""

import sys

from harness.clocks import TwoHosts
from harness.gpu import JOBS

PIPELINE = [sys.executable, JOBS / "train.py", "--pp=2", "--dp=2", "--tp=2", "--steps=6"]
# Each host has one replica, so that the gradients' collectives cross between them.
REPLICAS = [sys.executable, JOBS / "train.py", "--dp=2", "--tp=4", "--microbatches=2", "--steps=6"]


def test_probes_recover_a_shifted_clock(cluster, product):
    control = product.new_path("control")
    control.mkdir()
    hosts = TwoHosts(cluster, ranks=8)
    job = hosts.start_under_daemons([*REPLICAS, f"--control={control}", "--pause-at=1,5"])

    def wait_for_steps(count):
        def done():
            return sum(file.stat().st_size >= count for file in control.glob("progress.*")) == 8

        job[0].wait_for(done, f"{count} steps")

    wait_for_steps(1)
    hosts.wait_for_ranks(job)
    hosts.second.start(8)
    (control / "resume.1").touch()
    wait_for_steps(5)
    capture = hosts.first.stop()
    (control / "resume.5").touch()
    assert hosts.check("probes", capture) <= 20_000
    for process in job:
        process.succeed()


def test_two_runs_into_one_folder_give_one_report(cluster):
    hosts = TwoHosts(cluster, ranks=8)
    for process in hosts.start_under_runs(PIPELINE):
        process.succeed()
    hosts.check("operations")
