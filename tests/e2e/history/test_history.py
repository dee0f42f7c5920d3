"""`history`, `health` and --on-event, with real daemons and agents."""

import json
import re
import signal
import time
from datetime import datetime
from pathlib import Path

import pytest
from harness.fakes import start_job
from harness.processes import wait_until
from harness.prometheus import SERVE_METRICS, get, metric_values, metrics_address

CLOCK_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+"
HOSTILE_NAME = "$(touch hacked) `touch hacked`; touch hacked \"'"


def connect(job):
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} {len(job)}")


def step(job, late_ms=0):
    """The last rank enqueues later by `late_ms`, and the others pause until it has, as after reading the loss."""
    for process in job:
        own_ms = late_ms if process is job[-1] else 0
        process.send(f"kernel forward {(30 + own_ms) * 1000} 7; sync; nccl 1 5 AllReduce:4096")
    for process in job:
        process.do()


def events_in(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def seconds(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def culprits(event):
    return [(culprit["rank"], culprit["host"]) for culprit in event["culprits"]]


def test_a_job_that_slowed_hung_and_was_killed_is_remembered_after_every_daemon_restarts(cluster):
    told = cluster.product.new_path("events")
    flags = [f"--on-event=cat >> '{told}'", "--slowdown=100%", "--stall-after=3s", SERVE_METRICS]
    began = time.time()
    nodes = cluster.start(3, *flags, "--auto-capture=10000%")
    job = cluster.start_job(name=HOSTILE_NAME)
    connect(job)

    def knows_the_usual_step():
        return all(metric_values(node.ndtraced, "ndtrace_job_usual_step_seconds") for node in nodes)

    def kinds():
        return sorted(event["kind"] for event in events_in(told))

    wait_until(lambda: step(job) or knows_the_usual_step(), "the usual step time")
    wait_until(lambda: step(job, late_ms=250) or {"slowdown", "straggler"} <= set(kinds()), "two events")
    straggler = nodes[1].json("status")["straggler"]
    assert (straggler["result"], straggler["inferred"], straggler["ranks"][0]["rank"]) == ("found", True, 2)
    step(job[:2])
    wait_until(lambda: "stall" in kinds(), "the stall")
    assert re.search(rf"Stall, noticed {CLOCK_TIME}: Culprit: rank 2 on node2", nodes[1].cli("status").stdout)
    assert re.search(f"The last operation was at {CLOCK_TIME}", nodes[1].cli("hang").stdout)
    assert nodes[1].cli("hang", "--check").exit_code == 3
    for node in nodes:
        metrics = get(metrics_address(node.ndtraced), "/metrics")
        assert 'kind="stall",rank="2",host="node2",inferred="false"} 1' in metrics
        assert 'kind="straggler",rank="2",host="node2",inferred="true"} 1' in metrics
    for process in job:
        process.signal(signal.SIGKILL)
    wait_until(lambda: nodes[0].json("history")["jobs"][0]["outcome"] != "running", "the end")
    ended = time.time()
    for node in nodes:
        node.ndtraced.signal(signal.SIGTERM)
    for node in nodes:
        node.ndtraced.succeed()
        node.launch(*flags)

    history = nodes[1].json("history", "--job", HOSTILE_NAME)
    (attempt,) = history["jobs"]
    assert (history["failed_hosts"], history["warnings"]) == ([], [])
    assert (attempt["outcome"], attempt["hung_first"]) == ("killed", True)
    assert (attempt["hosts"], attempt["missing_ranks"]) == (["node0", "node1", "node2"], [])
    events = {event["kind"]: event for event in attempt["events"]}
    times = [attempt["started"], events["slowdown"]["time"], events["stall"]["time"], attempt["ended"]]
    times = [began, *map(seconds, times), ended]
    assert times == sorted(times)
    assert culprits(events["stall"]) == culprits(events["straggler"]) == [(2, "node2")]
    assert events["slowdown"]["step_ns"] > 2 * events["slowdown"]["usual_step_ns"]
    assert attempt["step_times"][-1]["step_ns"] >= 250e6 > min(point["step_ns"] for point in attempt["step_times"])

    # A machine whose load changes may slow the job further, but no host may repeat what another has told.
    open_rise = {}
    for event in attempt["events"]:
        rise = event["step_ns"] / event["usual_step_ns"] if event["kind"] == "slowdown" else 1
        assert rise > 2 * open_rise.get(event["kind"], 0) or event["kind"] == "recovery", attempt["events"]
        open_rise[event.get("recovered_from", event["kind"])] = 0 if event["kind"] == "recovery" else rise
    assert sorted(event["id"] for event in events_in(told)) == sorted(event["id"] for event in attempt["events"])
    assert all(event["job"] == attempt["job"] for event in events_in(told))
    assert not list(cluster.product.folder.rglob("hacked"))

    text = nodes[2].cli("history").succeed().stdout
    story = f"hung, then killed.*Step time .*█.*{CLOCK_TIME}  started.*  slowdown .*  stall +Culprit: rank 2 on node2"
    assert re.search(f"{story}.*{CLOCK_TIME}  killed", text, re.DOTALL), text
    listed = wait_until(lambda: re.search(rf"{CLOCK_TIME} +{CLOCK_TIME} +(.*)", nodes[0].cli("jobs").stdout), "times")
    assert listed[1] == "hung, then ended"

    worst, *others = nodes[0].json("health")["hosts"]
    counts = ("host", "jobs", "culprit", "stalls", "stragglers")
    assert [worst[key] for key in counts] == ["node2", 1, 1, 1, 1]
    assert [(host["jobs"], host["culprit"]) for host in others] == [(1, 0), (1, 0)]
    assert re.search(r"GPU.*\n  node2 +all +1 of 1 job", nodes[0].cli("health").stdout)

    nodes[2].ndtraced.kill()
    history = nodes[0].json("history")
    assert history["jobs"][0]["missing_ranks"] == [2] and len(history["failed_hosts"]) == 1


def test_a_daemon_serves_with_a_damaged_database_and_says_what_was_lost(product):
    daemon = product.daemon()
    start_job(product, name="first")[0].succeed()
    wait_until(lambda: product.json("history")["jobs"][0]["outcome"] == "finished", "the end")
    daemon.kill()
    (product.state / "history.db").write_bytes(b"damage" * 10_000)
    (product.state / "history.db-journal").unlink(missing_ok=True)
    daemon = product.daemon()
    start_job(product, name="second\x1b[2J")
    history = wait_until(lambda: (answer := product.json("history"))["jobs"] and answer, "the new job")
    assert [job["job"] for job in history["jobs"]] == [r"second\x1b[2J"]
    assert "\x1b" not in product.cli("history").succeed().stdout
    assert any("damaged" in each["warning"] for each in history["warnings"])
    assert "damaged" in product.cli("health").succeed().stdout
    daemon.wait_for(lambda: "history.db.damaged" in daemon.stderr, "the log")


def test_a_command_that_never_ends_is_killed_with_its_children_and_holds_nothing_up(product):
    child = product.new_path("child")
    command = f"--on-event=sleep 1000 & echo $! >> '{child}'; wait"
    daemon = product.daemon(command, "--on-event-timeout=2s", "--stall-after=2s", SERVE_METRICS)
    job = start_job(product, ranks=2)
    connect(job)
    for _ in range(4):
        step(job)
    step(job[:1])
    wait_until(lambda: product.json("status")["stall"], "the stall")
    step(job[1:])
    wait_until(lambda: step(job) or not product.json("status")["stall"], "the recovery")
    assert [event["kind"] for event in product.json("history")["jobs"][0]["events"]][:2] == ["stall", "recovery"]
    daemon.wait_for(lambda: "--on-event failed: it was killed after" in daemon.stderr, "the time limit")
    wait_until(lambda: metric_values(daemon, "ndtrace_event_commands_total")[1] >= 1, "the metric")

    def is_gone():
        try:
            return ") Z " in Path("/proc", child.read_text().split()[0], "stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    wait_until(is_gone, "the command's child to die")


@pytest.mark.parametrize("since", ["7", "0s", "-1d", "nand", "9999d"])
def test_a_wrong_time_is_a_usage_error(product, since):
    process = product.cli("history", f"--since={since}")
    assert process.exit_code == 2 and "--since" in process.stderr
