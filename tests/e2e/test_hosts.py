"""One job on several hosts: finding them, and recording them as one."""

import os

import pytest
from harness.cluster import hosts_of, kernels_of, launch_kernels
from harness.fakes import FAKE_ENV, FAKE_JOB
from harness.processes import wait_until
from harness.product import BUILD, Capture, assert_complete


def test_a_job_is_started_on_one_host_and_stopped_on_another(cluster):
    first, second, outsider = cluster.start(3)
    job = cluster.start_job(2, nodes=[first, second])
    assert first.json("jobs")["jobs"][0]["ranks"] == [0, 1]
    assert [(j["host"], j["ranks"]) for j in outsider.json("jobs", "--all-hosts")["jobs"]] == [
        ("node0", [0, 1]),
        ("node1", [2, 3]),
    ]
    for starter, stopper in [(second, outsider), (outsider, first)]:
        assert sorted(starter.start(4)["hosts"]) == ["node0", "node1"]
        assert [rank["state"] for rank in stopper.ranks()] == ["recording"] * 4
        assert "already being recorded" in stopper.cli("start").stderr
        launch_kernels(job)
        capture = stopper.stop()
        report = capture.report()
        assert_complete(report, ranks=4)
        assert kernels_of(report) == {0: 10, 1: 11, 2: 12, 3: 13}
        assert hosts_of(report) == ["node0", "node0", "node1", "node1"]
        assert len(list(capture.path.rglob("*.seg"))) == 4


def test_commands_go_through_relays_and_around_a_lost_one(cluster):
    nodes = cluster.start(7, "--relay-hosts=2")
    job = cluster.start_job()
    assert len(nodes[0].start(7)["hosts"]) == 7
    launch_kernels(job)
    nodes[0].ndtraced.kill()
    assert len(nodes[6].json("hang")["failed_hosts"]) == 1
    report = nodes[6].stop().report()
    assert kernels_of(report) == {rank: 10 + rank for rank in range(1, 7)}
    assert report["quality"]["missing_hosts"] == ["node0"]


def test_hosts_come_from_a_list_a_file_or_slurm_and_only_allowed_ones_are_asked(cluster):
    nodes = cluster.make(4)
    for node in nodes:
        node.launch(peers=None, peer_subnets=f"{cluster.subnet}.0/30")
    cluster.start_job(name="plain")
    cluster.start_job(name="slurm", env={"SLURM_JOB_NODELIST": f"{cluster.subnet}.[1-4]"})
    host_file = nodes[0].folder / "hostfile"
    host_file.write_text("# GPUs\r\n" + "".join(f"{node.ip} slots=8\r\n" for node in nodes))
    assert len(nodes[0].ranks("--job", "plain")) == 1
    assert "1 of 4 ranks" in nodes[0].cli("start", "--job", "plain").stdout
    for flags in (
        ["--job", "slurm"],
        ["--job", "plain", "--hosts", "hostfile"],
        ["--job", "plain", "--hosts", f"{cluster.subnet}.[2-4]:{cluster.port}"],
    ):
        status = nodes[0].json("status", *flags)
        assert [rank["host"] for rank in status["ranks"]] == ["node0", "node1", "node2"]
        (refused,) = status["failed_hosts"]
        assert refused["host"].startswith(nodes[3].ip) and "do not allow" in refused["problem"]
    wrong = nodes[0].cli("status", "--hosts", "gpu[4-1]")
    assert wrong.exit_code == 2 and "bad range" in wrong.stderr


def test_a_name_stands_for_all_its_addresses(cluster):
    nodes = cluster.make(3, net=True)
    for node in nodes[1:]:
        node.launch()
    names = nodes[0].folder / "hosts"
    names.write_text("".join(f"{node.ip} workers\n" for node in nodes))
    own_names = ["unshare", "--mount", "sh", "-c", f'mount --bind {names} /etc/hosts && exec "$@"', "sh"]
    nodes[0].launch(
        wrapper=own_names, env={"RESOLV_MULTI": "on"}, peers="workers", peer_listen=f"0.0.0.0:{cluster.port}"
    )
    job = cluster.start_job()
    assert nodes[0].start(3)["failed_hosts"] == []
    launch_kernels(job)
    assert_complete(nodes[2].stop().report(), ranks=3)


def test_another_job_of_the_same_name_is_left_alone(cluster):
    first, second = cluster.start(2)
    for node in (first, second):
        cluster.start_job(2, nodes=[node])
    assert first.start(2)["hosts"] == ["node0"]
    assert [rank["state"] for rank in second.ranks()] == ["watching"] * 2


def test_the_start_and_the_duration_hold_on_clocks_that_are_hours_apart(cluster):
    nodes = cluster.start(3, clock_offsets_s=[7200, 0, 36000])
    job = cluster.start_job()
    for process in job:
        process.do("background kernel tick 1000 7")
    nodes[0].start(3, "--duration", "1s")
    wait_until(lambda: not nodes[0].json("status")["recording"], "the end of the duration")
    assert_complete(nodes[1].stop().report(), ranks=3)


def test_steps_are_counted_on_each_host(cluster):
    nodes = cluster.start(2)
    job = cluster.start_job()
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 2")
    nodes[1].start(2, "--steps", "4")
    step = "kernel forward 9 7; eager 100; autograd eager 1; nccl 1 5 AllReduce:4096; kernel adam 20000 7; cupti"
    wait_until(lambda: all([process.do(step) == "idle" for process in job]), "the recording to end by itself")
    assert nodes[0].stop().report()["steps"]["count"] == 4


def test_a_large_job_brings_the_kernels_of_a_few_ranks(cluster):
    nodes = cluster.start(3)
    job = cluster.start_job(2)
    nodes[0].start(6)
    launch_kernels(job)
    capture = Capture(nodes[0], nodes[0].new_path("capture"))
    stop = nodes[0].cli("stop", "--small-job", "2", "-o", capture.path).succeed()
    assert "the kernels of ranks 0,3." in stop.stderr and "--ranks" in stop.stderr
    assert_complete(capture.report(), ranks=6)
    assert len(list(capture.path.rglob("*.seg"))) == 2
    more = nodes[1].cli("fetch", "--ranks", "5,9", "-o", capture.path).succeed()
    assert "the kernels of ranks 0,3,5." in more.stderr and "No host sent the kernels of rank 9" in more.stderr
    nodes[2].cli("fetch", "--ranks", "all", "-o", capture.path).succeed()
    assert len(list(capture.path.rglob("*.seg"))) == 6


@pytest.mark.skipif(os.geteuid() != 0, reason="a simulated job belongs to root")
def test_the_suspects_kernels_come_with_the_sample(product):
    job = ["--pp=1", "--dp=4", "--tp=2", "--fault=slow_gpu", "--fault_rank=5", "--segments"]
    product.spawn([BUILD / "tests/bin/ndtrace-sim", *job, product.state / "simulated"]).succeed()
    product.daemon("--max-age-days=36500")  # The simulation's date is fixed.
    assert "the kernels of ranks 0,4-5." in product.cli("fetch", "--small-job", "2").succeed().stderr


def test_recordings_that_agents_began_by_themselves_are_stopped_as_one(cluster):
    nodes = cluster.start(2)
    job = cluster.start_job(env={"NDTRACE_START": 1})
    launch_kernels(job)
    assert kernels_of(nodes[1].stop().report()) == {0: 10, 1: 11}
    assert kernels_of(nodes[0].json("fetch", "-o", "again")) == {0: 10, 1: 11}
    assert not nodes[0].json("status")["recording"]


def test_a_host_outside_the_jobs_does_not_choose_between_them(cluster):
    first, second, outsider = cluster.start(3)
    for node in (first, second):
        job = node.inject([FAKE_JOB], {**FAKE_ENV, "NDTRACE_JOB": node.name})
        job.wait_for(lambda: node.poll("jobs")["jobs"], "the job")
    for command in ("status", "start", "stop", "fetch"):
        asked = outsider.cli(command)
        assert asked.exit_code == 1 and "choose one with --job" in asked.stderr
