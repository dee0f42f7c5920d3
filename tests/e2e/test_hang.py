"""`hang` on stuck jobs: on one host and several, recorded or not, and after they have been killed."""

import signal

import pytest
from harness.fakes import FAKE_DISK, FAKE_ENV, FAKE_JOB, spooled_kernels, start_job
from harness.processes import wait_until
from harness.product import CLI, assert_complete
from harness.prometheus import SERVE_METRICS, metric_values

CALLS = ["AllGather:4096", "ReduceScatter:2048", "AllReduce:1024"]
STEPS = 6


def calls(*which):
    return "; ".join(f"eager 1; nccl 1 5 {call}" for call in which)


def train(job):
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} {len(job)}", *[calls(*CALLS)] * STEPS)


def step_but_for(job, culprit, *its_calls):
    for rank, process in enumerate(job):
        if rank != culprit or its_calls:
            process.do(calls(*(its_calls if rank == culprit else CALLS)))


def verdict(product, *arguments, states=("hung",)):
    def ask():
        answer = product.poll("hang", *arguments)
        return answer and answer["state"] in states and answer

    return wait_until(ask, f"the state {states}", timeout_s=30)


def roots(answer):
    return [(finding["cause"], finding["ranks"]) for finding in answer["findings"]]


@pytest.mark.parametrize(
    "cause, its_calls, halt",
    [
        ("never_entered", [], None),
        ("stopped", [], signal.SIGSTOP),
        ("dead", [], signal.SIGKILL),
        ("skipped", CALLS[1:], None),
        ("other_size", ["AllGather:8192", *CALLS[1:]], None),
        ("other_operation", ["Broadcast:4096:0", *CALLS[1:]], None),
    ],
)
def test_each_cause_is_told_apart(product, cause, its_calls, halt):
    product.daemon()
    job = start_job(product, ranks=3)
    train(job)
    wait_until(lambda: [rank["operations"] for rank in product.ranks()] == [3 * STEPS] * 3, "the ledgers")
    if halt:
        job[1].signal(halt)
    step_but_for(job, 1, *its_calls)
    answer = verdict(product)
    assert (roots(answer), answer["victims"]) == ([(cause, [1])], [0, 2])
    (root,) = answer["findings"][0]["roots"]
    assert (root["pid"], root["operation"]["group"]) == (job[1].pid, [0, 1, 2]) and root["gpu"].startswith("GPU-")
    if cause != "other_operation":
        assert (root["operation"]["function"], root["operation"]["sequence"]) == ("AllGather", STEPS)
    saved = product.new_path("evidence")
    assert "Held up by that: ranks 0" in product.cli("hang", "-o", saved).succeed().stdout
    assert roots(product.json("hang", saved)) == roots(answer)
    assert f"ndtrace-cli hang {saved}" in product.cli("report", saved).stderr
    problems = [rank["problem"].partition(";")[0] for rank in product.ranks()]
    own = "" if cause == "dead" else f"holds the others up: {cause}"
    assert problems == ["waits for another rank", own, "waits for another rank"]
    assert "No rank has enqueued" in product.cli("status").stdout


def test_a_recording_names_the_stuck_kernel(product):
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2)
    train(job)
    job[0].send("kernel spin<'&\"> -1 7; " + calls(CALLS[0]))
    job[1].send("nccl 1 -1 " + CALLS[0])
    answer = verdict(product)
    assert (roots(answer), answer["findings"][0]["roots"][0]["kernel"]) == ([("stuck_kernel", [0])], "spin<'&\">")
    assert roots(product.json("hang")) == roots(answer)


def test_status_and_hang_say_what_to_do_when_a_blocking_copy_hides_the_kernel(product):
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2)
    train(job)
    release = product.new_path("release")
    job[0].send(f"kernel spin -1 7; {calls(CALLS[0])}; tolist {release}")
    job[1].send(f"nccl 1 -1 {CALLS[0]}; tolist {release}")
    wait_until(lambda: "cuda-gdb" in " ".join(product.json("hang")["quality"]["warnings"]), "the warning")
    wait_until(lambda: all("torch.cuda.synchronize()" in rank["problem"] for rank in product.ranks()), "the advice")
    answer = product.json("hang")
    assert (answer["state"], answer["findings"]) == ("inconclusive", [])
    release.touch()
    wait_until(lambda: roots(product.json("hang")) == [("stuck_kernel", [0])], "the kernel")
    wait_until(lambda: [rank["problem"] for rank in product.ranks()] == ["", ""], "the advice to go")


def start_gpu_threads(product, one_world):
    """Two processes with a thread for each of two GPUs. Each GPU has a communicator with its like in the other."""
    job = start_job(product, ranks=2, env={"FAKE_CUDA_DEVICES": 2})
    for number, process in enumerate(job):
        for gpu in (0, 1):
            process.do(f"gpu {gpu} comm {2 + gpu} {number} 2")
            if one_world:
                process.do(f"gpu {gpu} comm 1 {2 * number + gpu} 4")
    return job


def step_gpu_threads(job, one_world, order, but_for=None):
    """The threads of the second process run in the other order."""
    for number, process in enumerate(job):
        for gpu in order[::-1] if number else order:
            if 2 * number + gpu != but_for:
                world = f"; gpu {gpu} nccl 1 5 AllReduce:1024" if one_world else ""
                process.do(f"gpu {gpu} nccl {2 + gpu} 5 AllGather:4096{world}")


@pytest.mark.parametrize("one_world", [True, False])
def test_each_gpu_of_a_process_with_a_thread_for_each_is_a_rank(product, one_world):
    product.daemon()
    job = start_gpu_threads(product, one_world)
    for order in [(0, 1), (0, 1), (1, 0), (0, 1), (1, 0), (1, 0), (1, 0)]:
        step_gpu_threads(job, one_world, order)
    answer = verdict(product, states=["inconclusive", "hung"])
    assert (answer["state"], answer["findings"], answer["quality"]["missing_ranks"]) == ("inconclusive", [], [])
    step_gpu_threads(job, one_world, (0, 1), but_for=3)
    answer = verdict(product)
    assert (roots(answer), answer["victims"]) == ([("never_entered", [3])], [0, 1, 2])
    (root,) = answer["findings"][0]["roots"]
    assert (root["pid"], root["gpu"]) == (job[1].pid, product.ranks()[1]["gpu"].split(",")[1])


def test_a_stuck_kernel_is_put_down_to_its_own_gpu_of_the_process(product):
    product.daemon()
    job = start_gpu_threads(product, one_world=True)
    product.start(2)
    step_gpu_threads(job, True, (0, 1))
    waits = "gpu 0 nccl 1 -1 AllReduce:1024; gpu 1 nccl 1 -1 AllReduce:1024"
    job[0].do(waits)
    job[1].do("gpu 0 nccl 1 -1 AllReduce:1024; gpu 1 kernel spin -1 20; gpu 1 nccl 1 5 AllReduce:1024")
    answer = verdict(product)
    assert (roots(answer), answer["findings"][0]["roots"][0]["kernel"]) == ([("stuck_kernel", [3])], "spin")


def test_a_shared_pause_is_no_hang_and_a_recording_tells_it_from_a_stuck_network(product):
    product.daemon()
    job = start_job(product, ranks=2)
    train(job)
    assert verdict(product, states=["inconclusive"])["findings"] == []
    product.start(2)
    step_but_for(job, None)
    assert verdict(product, states=["paused"])["findings"] == []
    for process in job:
        process.send("nccl 1 -1 " + CALLS[0])
    (finding,) = verdict(product)["findings"]
    assert (finding["cause"], finding["ranks"], finding["candidates"]) == ("none_finished", [], [0, 1])
    assert f"AllGather #{STEPS + 1}" in finding["summary"]


def test_the_daemons_notice_a_stall_and_keep_its_evidence(cluster):
    nodes = cluster.start(3, "--stall-after=2s", SERVE_METRICS)
    job = cluster.start_job()
    train(job)
    job[2].signal(signal.SIGSTOP)
    step_but_for(job, 2)
    wait_until(
        lambda: all(each["stalled_ns"] > 0 for each in nodes[1].json("jobs", "--all-hosts")["jobs"]), "the stall"
    )
    assert nodes[1].cli("jobs", "--all-hosts").stdout.count("stalled for") == 3
    assert metric_values(nodes[2].ndtraced, "ndtrace_job_stalled_seconds")[0] >= 2
    wait_until(lambda: all(list(node.state.glob("ledgers/*/snapshot")) for node in nodes), "the evidence")
    assert any("is stalled" in node.ndtraced.stderr for node in nodes)
    for process in job:  # As a watchdog does, beginning with a victim.
        process.kill()
    nodes[2].ndtraced.kill()
    nodes[2].launch()
    saved = nodes[0].new_path("ledgers")
    wait_until(lambda: not any(each["alive"] for each in nodes[0].json("jobs", "--all-hosts")["jobs"]), "the deaths")
    for answer in nodes[1].json("hang"), nodes[0].json("fetch", "-o", saved), nodes[0].json("hang", saved):
        assert roots(answer) == [("stopped", [2])]
        assert answer["findings"][0]["roots"][0]["host"] == "node2"
        assert "evidence that was saved" in " ".join(answer["quality"]["warnings"])


def test_a_host_that_does_not_answer_is_listed_and_its_ranks_are_only_candidates(cluster):
    nodes = cluster.start(3, "--peer-timeout=1s")
    job = cluster.start_job()
    train(job)
    nodes[1].ndtraced.signal(signal.SIGSTOP)
    step_but_for(job, 1)
    answer = verdict(nodes[0])
    assert (roots(answer), answer["findings"][0]["candidates"]) == ([("unknown", [])], [1])
    assert (answer["quality"]["missing_hosts"], answer["quality"]["missing_ranks"]) == ([nodes[1].address], [1])


def test_the_capture_of_a_job_that_crashed_says_who_went_first(product):
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2)
    train(job)
    wait_until(lambda: spooled_kernels(product) == [6 * STEPS] * 2, "the kernels")
    job[1].kill()
    verdict(product)
    job[0].kill()
    assert roots(product.json("hang", product.stop().path)) == [("dead", [1])]


def test_a_shared_folder_is_read_while_the_job_runs_and_after_it_is_cancelled(product):
    folder = product.new_path("shared")
    env = {**FAKE_ENV, "SLURM_JOB_ID": 7, "SLURM_STEP_NUM_TASKS": 3}
    job = [product.spawn([CLI, "run", "-o", folder, "--", FAKE_JOB], {**env, "SLURM_PROCID": r}) for r in range(3)]
    train(job)
    step_but_for(job, 1)
    assert roots(verdict(product, folder)) == [("never_entered", [1])]
    for run in job:
        run.kill()
    assert roots(product.json("hang", folder)) == [("never_entered", [1])]


def test_cancelling_a_hung_job_under_run_keeps_its_cause(product):
    folder = product.new_path("shared")
    env = {**FAKE_ENV, "SLURM_JOB_ID": 7, "SLURM_STEP_NUM_TASKS": 3}
    job = [product.spawn([CLI, "run", "-o", folder, "--", FAKE_JOB], {**env, "SLURM_PROCID": r}) for r in range(3)]
    train(job)
    step_but_for(job, 2)
    verdict(product, folder)
    for run in reversed(job):
        run.signal(signal.SIGTERM)
        run.wait_for(lambda: run.exit_code is not None, "the end")
    answer = product.json("hang", folder)
    assert (answer["state"], roots(answer)) == ("ended", [("never_entered", [2])])


def test_a_frozen_disk_is_named_and_no_rank_is_blamed_for_it(product):
    frozen = product.new_path("frozen")
    daemon = product.daemon("--stall-after=2s", env={**FAKE_DISK, "FAKE_DISK_FROZEN": frozen})
    job = start_job(product, ranks=2)
    product.start(2)
    frozen.touch()
    train(job)
    daemon.wait_for(lambda: "has taken no write" in daemon.stderr, "the warning")
    for rank in product.ranks():
        assert (rank["state"], rank["operations"]) == ("recording", 3 * STEPS) and "disk" in rank["problem"]
    assert verdict(product, states=["paused"])["findings"] == [] and "is stalled" not in daemon.stderr
    assert "has taken no write" in product.cli("fetch").stderr

    step_but_for(job, 1)
    assert roots(verdict(product)) == [("never_entered", [1])]
    daemon.wait_for(lambda: "Rank 1" in daemon.stderr, "the stall")
    step_but_for(job, 0)
    frozen.unlink()
    daemon.wait_for(lambda: "takes writes again" in daemon.stderr, "the recovery")
    assert_complete(product.stop().report(), ranks=2)


def test_a_folder_without_ledgers_or_with_damaged_ones_is_named(product):
    empty = product.new_path("empty")
    empty.mkdir()
    assert "holds no snapshot" in product.cli("hang", empty).stderr
    (empty / "snapshot").write_bytes(b"nonsense")
    refusal = product.cli("hang", empty)
    assert refusal.exit_code == 1 and str(empty / "snapshot") in refusal.stderr
    assert product.cli("hang", empty, "--job", "x").exit_code == 2
