"""A host that dies, stops or is cut off is named, holds up nothing, and costs no other host's records."""

import json
import os
import signal

import pytest
from harness.cluster import kernels_of, launch_kernels, warnings_of
from harness.processes import wait_until
from harness.product import CLI, DAEMON, Capture, assert_complete

SHORT_WAIT = "--peer-timeout=1500ms"
FAULTS = ["killed", "stopped", "cut_off"]


def fail(node, fault):
    if fault == "cut_off":
        node.link(False)
    elif fault == "stopped":
        node.ndtraced.signal(signal.SIGSTOP)
    else:
        node.ndtraced.kill()


def mend(node, fault):
    if fault == "cut_off":
        node.link(True)
    elif fault == "stopped":
        node.ndtraced.signal(signal.SIGCONT)
    else:
        node.launch(SHORT_WAIT)


def own_state(node):
    """Of the one rank on that node, without asking others."""
    return node.ranks("--hosts", node.name)[0]["state"]


def stored_kernels(node):
    return list(kernels_of(node.poll("report", node.spooled().path) or {"ranks": []}).values())


def wait_until_stored(node, kernels):
    wait_until(lambda: stored_kernels(node) == [kernels], f"the records of {node.name}")


def test_a_host_that_is_down_at_the_start_is_named_in_the_report(cluster):
    first, second, third = cluster.start(3, SHORT_WAIT)
    job = cluster.start_job()
    fail(third, "killed")
    (failed,) = first.start(2)["failed_hosts"]
    assert failed["host"] == third.address and "nothing listens" in failed["problem"]
    launch_kernels(job)
    report = second.stop().report()
    assert kernels_of(report) == {0: 10, 1: 11}
    assert f"began without host {third.address}: nothing listens" in warnings_of(report)


def test_a_host_that_is_down_and_runs_none_of_the_job_goes_unmentioned(cluster):
    first, second, _ = cluster.make(3)
    first.launch()
    second.launch()
    cluster.start_job(nodes=[first, second])
    assert first.start(2)["failed_hosts"] == []
    assert "host " not in warnings_of(second.stop().report())
    assert len(first.json("jobs", "--all-hosts")["failed_hosts"]) == 1


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("command", ["start", "stop"])
def test_a_host_fails_in_the_middle_of_a_command(cluster, command, fault):
    first, second, third = cluster.start(3, SHORT_WAIT, net=fault == "cut_off")
    job = cluster.start_job()
    if command == "stop":
        first.start(3)
        launch_kernels(job)
        wait_until_stored(third, 12)
    # While its rank is stopped, the third host cannot finish the command.
    job[2].signal(signal.SIGSTOP)
    capture = Capture(first, first.new_path("capture"))
    pending = first.spawn([CLI, command, "--json", *["-o", capture.path] * (command == "stop")])
    awaited = "recording" if command == "start" else "stopped"
    pending.wait_for(lambda: own_state(second) == awaited, "the command to reach the hosts")
    fail(third, fault)
    answer = json.loads(pending.succeed().stdout)
    if command == "start":
        assert (answer["answered"], [host["host"] for host in answer["failed_hosts"]]) == (2, ["node2"])
        launch_kernels(job[:2])
        capture = second.stop()
    else:
        assert "Host node2 failed" in pending.stderr
    report = capture.report()
    assert kernels_of(report) == {0: 10, 1: 11} and report["quality"]["missing_ranks"] == [2]
    assert report["quality"]["missing_hosts"] == ["node2"]
    assert "records of host node2 have not arrived" in warnings_of(report)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_coordinator_fails_while_recording_and_fetch_completes_the_capture(cluster, fault):
    first, second, third = cluster.start(3, SHORT_WAIT, net=fault == "cut_off")
    job = cluster.start_job()
    first.start(3)
    launch_kernels(job)
    wait_until_stored(first, 10)
    fail(first, fault)
    assert [host["host"] for host in second.json("status")["failed_hosts"]] == ["node0"]
    capture = second.stop()
    assert kernels_of(capture.report()) == {1: 11, 2: 12}
    assert "records of host node0 have not arrived" in warnings_of(capture.report())

    mend(first, fault)
    wait_until(lambda: [rank["state"] for rank in third.ranks()].count("recording") == 1, "the host to be back")
    report = third.json("fetch", "-o", capture.path)
    assert_complete(report, ranks=3)
    assert kernels_of(report) == {0: 10, 1: 11, 2: 12} and "not arrived" not in warnings_of(report)
    assert own_state(first) == "stopped"


def test_a_host_that_missed_the_stop_takes_part_in_the_next_recording(cluster):
    first, second = cluster.start(2, SHORT_WAIT)
    job = cluster.start_job()
    first.start(2)
    launch_kernels(job)
    fail(second, "stopped")
    first.stop()
    mend(second, "stopped")
    first.start(2)
    launch_kernels(job)
    assert kernels_of(second.stop().report()) == {0: 10, 1: 11}


@pytest.mark.parametrize("fault", ["killed", "stopped"])
def test_the_cli_gives_up_on_its_own_daemon_and_another_takes_over(cluster, fault):
    first, second = cluster.start(2, SHORT_WAIT)
    job = cluster.start_job()
    job[0].signal(signal.SIGSTOP)
    pending = first.spawn([CLI, "start"])
    pending.wait_for(lambda: own_state(second) == "recording", "the start")
    fail(first, fault)
    assert pending.wait() == 1 and "see whether ndtraced is" in pending.stderr
    job[1].do("background kernel tick 1000 7")
    wait_until(lambda: any(stored_kernels(second)), "the recording to go on")
    assert kernels_of(second.stop().report())[1] > 0


def test_a_slow_host_is_left_for_later(cluster):
    first, second = cluster.start(2, net=True)
    job = cluster.start_job()
    first.start(2)
    job[0].do("eager 10")
    job[1].do("eager 200000")
    limit = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "200kbit", "burst", "16k", "latency", "100ms"]
    if second.spawn(limit).wait() != 0:
        pytest.skip("this kernel cannot limit a link's rate")
    capture = first.stop("--timeout", "2s")
    assert kernels_of(capture.report())[0] == 10
    assert "records of host node1 have not arrived" in warnings_of(capture.report())
    assert not list(capture.path.rglob("*.tmp"))
    second.spawn(["tc", "qdisc", "del", "dev", "eth0", "root"]).succeed()
    report = first.json("fetch", "-o", capture.path)
    assert kernels_of(report)[1] > 0 and "not arrived" not in warnings_of(report)


@pytest.mark.plain_build
def test_a_thousand_hosts_take_no_thread_each(cluster):
    (node,) = cluster.make(1, net=True)
    # In the node's own network, every loopback address leads to this second daemon.
    apart = {"NDTRACE_RUNTIME_DIR": node.scratch / "run2", "NDTRACE_STATE_DIR": node.scratch / "state2"}
    certificates = cluster.certificates / node.name
    other = node.spawn([DAEMON, "--peer-listen=0.0.0.0:7000", "--certificates", certificates], apart)
    other.wait_for(lambda: "listening" in other.stderr, "the second daemon")
    daemon = node.launch(SHORT_WAIT, peers="127.0.[1-4].[1-250]:7000")
    other.signal(signal.SIGSTOP)
    before = len(os.listdir(f"/proc/{daemon.pid}/task"))
    pending = node.spawn([CLI, "jobs", "--all-hosts", "--json"])
    pending.wait_for(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) >= 1000, "all the calls to be in progress")
    assert len(os.listdir(f"/proc/{daemon.pid}/task")) < before + 100
    assert len(json.loads(pending.succeed().stdout)["failed_hosts"]) == 1000
    other.signal(signal.SIGCONT)
    wait_until(lambda: not node.json("jobs", "--all-hosts")["failed_hosts"], "every address to answer")
