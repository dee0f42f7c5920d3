"""Several `run`s, as under srun, that write into one folder."""

import json
import os
import signal

from harness.cluster import kernels_of, launch_kernels, warnings_of
from harness.fakes import FAKE_ENV, FAKE_JOB
from harness.processes import wait_until
from harness.product import CLI, Capture, assert_complete


def srun(product, folder, ranks, size, command=(FAKE_JOB,), job_id=7):
    common = {**FAKE_ENV, "SLURM_JOB_ID": job_id, "SLURM_STEP_NUM_TASKS": size}
    run = [CLI, "run", "-o", folder, "--json", "--", *command]
    return [product.spawn(run, {**common, "SLURM_PROCID": rank}, start_new_session=True) for rank in ranks]


def finish(runs):
    for run in reversed(runs):
        run.succeed()


def wait_for_kernels(product, folder, expected):
    wait_until(lambda: kernels_of(product.poll("report", folder) or {"ranks": []}) == expected, "the records")


def test_the_folder_is_one_job_while_it_runs_and_only_one_run_reports(product):
    folder = product.new_path("shared")
    runs = srun(product, folder, range(3), 3)
    launch_kernels(runs)
    wait_for_kernels(product, folder, {0: 10, 1: 11, 2: 12})
    finish(runs)
    assert_complete(Capture(product, folder).report(), ranks=3)
    assert_complete(json.loads(runs[0].stderr.partition("\n")[2]), ranks=3)
    for run in runs[1:]:
        assert len(run.stderr.splitlines()) == 1 and f"report {folder}" in run.stderr


def test_no_node_of_a_large_job_reports(product):
    (run,) = srun(product, product.new_path("shared"), [0], 4096, [FAKE_JOB, "eager 1"])
    assert len(run.succeed().stderr.splitlines()) == 1


def test_the_parts_survive_a_cancelled_job(product):
    folder = product.new_path("shared")
    runs = srun(product, folder, [0], 2)
    runs += srun(product, folder, [1], 2, ["sh", "-c", f"trap '' TERM; exec {FAKE_JOB}"])
    launch_kernels(runs)
    wait_for_kernels(product, folder, {0: 10, 1: 11})
    for run in runs:
        os.killpg(run.pid, signal.SIGTERM)
    runs[1].do("eager 4")
    wait_for_kernels(product, folder, {0: 10, 1: 15})
    for run in runs:
        run.kill()
    report = Capture(product, folder).report()
    assert kernels_of(report) == {0: 10, 1: 15} and "cut off" in warnings_of(report)


def test_an_earlier_run_is_left_out_and_named(product):
    folder = product.new_path("shared")
    # The same job again, then a smaller one in the same allocation, then another job that lacks its first node.
    for number, (ranks, size, job_id) in enumerate([([0, 1], 2, 7), ([0, 1], 2, 7), ([0], 1, 7), ([1], 2, 8)]):
        runs = srun(product, folder, ranks, size, job_id=job_id)
        for run in runs:
            run.do(f"eager {number + 1}")
        finish(runs)
        report = Capture(product, folder).report()
        assert [(rank["rank"], rank["kernels"]) for rank in report["ranks"]] == [(rank, number + 1) for rank in ranks]
        assert ("Left out" in warnings_of(report)) == (number > 0)
