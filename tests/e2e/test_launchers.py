"""Jobs and ranks under each launcher's variables. tests/deploy runs the real launchers."""

import sys

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, record, start_job
from harness.processes import wait_until
from harness.product import AGENT, assert_complete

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
RESTARTING_LAUNCHER = """
import ctypes, os, subprocess, sys
ctypes.CDLL("libcuda.so.1").cuInit(0)
for rank in "01":
    env = {**os.environ, "WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}
    worker = subprocess.Popen([sys.argv[1]], env=env, stdin=subprocess.PIPE)
    input()
    worker.communicate()
"""
RESTARTS = "TORCHELASTIC_RESTART_COUNT"


@pytest.mark.parametrize(
    "env",
    [{}, {"NDTRACE_JOB": "named"}, {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}],
    ids=["plain", "named", "slurm"],
)
@pytest.mark.plain_build
def test_the_launcher_is_not_counted(product, env):
    """It initialises CUDA, as torchrun does, but is neither a rank nor a job."""
    product.daemon()
    launcher = product.inject([sys.executable, "-c", LAUNCHER, FAKE_JOB], {**FAKE_ENV, **env})
    launcher.wait_for(lambda: [rank["rank"] for rank in product.ranks()] == [0, 1], "both workers")
    assert len(product.json("jobs")["jobs"]) == 1
    product.start(2)
    launcher.send("eager 5")
    launcher.wait_for(lambda: launcher.stdout.count("done") == 2, "the kernels")
    assert_complete(product.stop().report(), ranks=2)


TORCH = "RANK={} WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500"
SRUN = "SLURM_JOB_ID=42 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID="
# The job's name, and a rank's variables.
LAUNCHERS = {
    "torchrun": ("node1:29500", TORCH + " TORCHELASTIC_RUN_ID=none"),
    "torchrun with --rdzv-id": ("llama", TORCH + " TORCHELASTIC_RUN_ID=llama"),
    "deepspeed": ("node1:29500", TORCH + " CROSS_RANK=0"),
    "srun, with or without enroot": ("42", SRUN + "{}"),
    "torchrun under srun": ("42", f"{SRUN}0 {TORCH} TORCHELASTIC_RUN_ID=llama"),
    "Open MPI": ("1234", "PMIX_NAMESPACE=1234 OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=2"),
    "Open MPI under sbatch": ("42", SRUN + "0 PMIX_NAMESPACE=1234 OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=2"),
    "MPICH": ("named", "NDTRACE_JOB=named PMI_RANK={} PMI_SIZE=2"),
    "Ray Train": ("01000000", TORCH + " RAY_JOB_ID=01000000"),
    "Docker and Kubernetes": ("train", TORCH + " TORCHELASTIC_RUN_ID=none NDTRACE_JOB=train"),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_job_and_its_ranks_are_found(product, launcher):
    name, variables = LAUNCHERS[launcher]
    product.daemon()
    for rank in (1, 0):
        job = product.inject([FAKE_JOB], {**FAKE_ENV, **dict(v.split("=") for v in variables.format(rank).split())})
    product.wait_for_ranks(job, 2, "--job", name)
    assert sorted(rank["rank"] for rank in product.ranks("--job", name)) == [0, 1]


def test_a_restart_that_torchrun_counts_on_one_node_only_loses_no_host(cluster):
    """A node whose workers are restarted because of another node's keeps its count."""
    nodes = cluster.start(2)
    for process in cluster.start_job():
        process.succeed()
    common = {**FAKE_ENV, "NDTRACE_JOB": "job", "WORLD_SIZE": 2}
    job = [node.inject([FAKE_JOB], {**common, "RANK": r, RESTARTS: r}) for r, node in enumerate(nodes)]
    nodes[0].wait_for_ranks(job[0], 2, "--attempt", 1)
    nodes[0].start(2)
    for process in job:
        process.do("eager 5")
    report = nodes[0].stop().report()
    assert_complete(report, ranks=2)
    assert not any("restarted" in warning for warning in report["quality"]["warnings"])


@pytest.mark.plain_build
def test_workers_that_come_again_under_one_launcher_with_other_ranks_are_a_new_attempt(product):
    product.daemon()
    launcher = product.inject([sys.executable, "-c", RESTARTING_LAUNCHER, FAKE_JOB], {**FAKE_ENV, "NDTRACE_JOB": "j"})
    launcher.wait_for(lambda: [rank["rank"] for rank in product.ranks()] == [0], "the first worker")
    launcher.send("")
    launcher.wait_for(lambda: [rank["rank"] for rank in product.ranks()] == [1], "the second worker alone")
    assert product.json("status")["attempt"] == 1


@pytest.mark.parametrize("env", [{}, {"RAY_RAYLET_PID": 1}], ids=["mp.spawn", "Ray"])
def test_workers_that_inherit_their_tasks_number_are_ranks_of_their_own(product, env):
    product.daemon("--lead", "1ms")
    task = {**FAKE_ENV, "SLURM_JOB_ID": 7, "SLURM_STEP_NUM_TASKS": 2, **env}
    job = [product.inject([FAKE_JOB], {**task, "SLURM_PROCID": rank // 2}) for rank in range(4)]
    product.wait_for_ranks(job[0], 4)
    product.start(4)
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 4; eager {rank + 1}; repeat {2 if rank == 3 else 3} nccl 1 5 AllReduce:8")
    expected = [None] * 4 if env else [0, 1, 2, 3]
    wait_until(lambda: [rank["rank"] for rank in product.ranks()] == expected, "the ranks")
    report = product.stop().report()
    assert_complete(report, ranks=4)
    assert [rank["kernels"] for rank in report["ranks"]] == [4, 5, 6, 6]
    (finding,) = wait_until(lambda: product.json("hang")["findings"], "the hang")
    assert (finding["ranks"], finding["roots"][0]["pid"]) == ([3], job[3].pid)


EARLY_NVTX = {"FAKE_BEFORE_INIT": "push import; pop"}
IN_A_RANGE = "push step; eager 1; pop"


def stored_ranges(capture):
    return capture.report()["ranks"][0]["records"]["range"]["stored"]


@pytest.mark.parametrize("path, stored", [(None, 2), ("/old/libagent.so", 2), ("/another/tool.so", 0)])
def test_run_keeps_the_ranges_of_a_job_that_used_nvtx_before_cuda(product, path, stored):
    assert stored_ranges(record(product, IN_A_RANGE, env={**EARLY_NVTX, "NVTX_INJECTION64_PATH": path})) == stored


@pytest.mark.parametrize("path, stored", [(AGENT, 2), (None, 0)], ids=["set", "unset"])
def test_nvtx_that_is_used_before_cuda_needs_its_own_variable(product, path, stored):
    product.daemon("--lead", "1ms")
    (job,) = start_job(product, env={**EARLY_NVTX, "NVTX_INJECTION64_PATH": path})
    product.start(1)
    job.send(IN_A_RANGE)
    job.wait_for(lambda: len(job.answers()) == 2, "the range")
    assert stored_ranges(product.stop()) == stored


def test_reports_name_the_pod(product):
    pods = ["train-0", "train-1", "train-2", "train-3\x1b[2J"]
    step = "push step; kernel gemm {} 7; nccl 1 100 AllReduce:4096; pop"
    product.daemon()
    common = {**FAKE_ENV, "NDTRACE_JOB": "train", "WORLD_SIZE": 4}
    job = [product.inject([FAKE_JOB], {**common, "RANK": rank, "NDTRACE_POD": pod}) for rank, pod in enumerate(pods)]
    product.wait_for_ranks(job[0], 4)
    product.start(4)
    for rank, process in enumerate(job):
        process.send(f"comm 1 {rank} 4", *[step.format(40_000 if rank == 3 else 20_000)] * 12)
    for process in job:
        process.do("sync")
    capture = product.stop()
    report = capture.report()
    assert [rank["pod"] for rank in report["ranks"]] == [*pods[:3], "train-3\\x1b[2J"]
    (slow,) = (finding for finding in report["findings"] if finding["kind"] == "slow_gpu")
    assert "pod train-3" in slow["summary"]
    text = product.cli("report", capture.path, "--full").succeed().stdout
    assert "train-0" in text and "\x1b" not in text
