"""Rolling recordings, automatic capture and `status --watch`."""

import json
import re
from pathlib import Path

import pytest
from harness.fakes import start_job
from harness.processes import wait_until
from harness.product import CLI, Capture
from harness.prometheus import SERVE_METRICS, metric_values


def connect(job):
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} {len(job)}")


def step(*jobs, forward_ms=60, late_ms=0):
    """One step of every job. Each one's rank 1 computes for longer by `late_ms`, and the others wait for it."""
    for job in jobs:
        for rank, process in enumerate(job):
            own_ms = late_ms if rank == 1 else 0
            process.send(
                f"kernel forward {(forward_ms + own_ms) * 1000} 7; eager 100; autograd eager 1; sync; "
                f"nccl 1 {(late_ms - own_ms + 2) * 1000} AllReduce:4096; sync; kernel adam 100 7"
            )
    for job in jobs:
        for process in job:
            process.do()


def step_until(condition, what, *jobs, **pace):
    return wait_until(lambda: step(*jobs, **pace) or condition(), what)


def fetch(product, *flags):
    return Capture(product, product.json("fetch", "-o", product.new_path("capture"), *flags)["capture"])


def test_keep_bounds_the_disk_and_gives_snapshots_while_it_goes_on(product):
    product.daemon("--default-duration", "1s")
    job = start_job(product, ranks=2)
    connect(job)
    product.start(2, "--keep", "1s")

    def reached(number):
        segments = [int(path.suffixes[0][1:]) for path in product.state.glob("*/part-*/*.seg")]
        assert len(segments) <= 2 * 7
        return segments and max(segments) >= number

    snapshots = []
    for number in (8, 16):
        step_until(lambda: reached(number), f"segment {number}", job)
        snapshots.append(fetch(product))
        assert product.json("status")["recording"]
    refused = product.cli("fetch", "-o", snapshots[0].path)
    assert refused.exit_code == 1 and "earlier snapshot" in refused.stderr

    aged_out = []
    for capture in [*snapshots, product.stop()]:
        report = capture.report()
        assert report["quality"]["lost_records"] == 0
        assert any("keeps only about the last" in warning for warning in report["quality"]["warnings"])
        assert all(rank["kernels"] > 0 for rank in report["ranks"])
        aged_out.append(report["ranks"][0]["records"]["launch"]["aged_out"])
    assert 0 < aged_out[0] < aged_out[1] <= aged_out[2]
    for rank in report["ranks"]:
        for tally in rank["records"].values():
            assert tally["produced"] == tally["stored"] + tally.get("aged_out", 0)
    assert sorted(snapshots[0].slices("kernel")) == [0, 1]
    wait_until(lambda: not list((product.state / "snapshots").iterdir()), "the daemon to drop its snapshots")


@pytest.mark.parametrize("flags, exit_code", [("--keep 60s --steps 3", 2), ("--keep x", 2), ("--keep 10ms", 1)])
def test_a_wrong_window_is_refused(product, flags, exit_code):
    product.daemon()
    start_job(product)
    process = product.cli("start", *flags.split())
    assert process.exit_code == exit_code and "--keep" in process.stderr


def test_a_slowdown_on_three_hosts_makes_one_recording_whose_report_names_the_rank(cluster):
    nodes = cluster.start(3, "--auto-capture=100%", "--auto-capture-steps=4", "--detach", SERVE_METRICS)
    # Hosts take turns by rank. With no rank 0, and ranks so close, all of them ask at once.
    jobs = {"orderly": cluster.start_job(name="orderly"), "race": cluster.start_job(name="race", env={"RANK": 1})}
    for job in jobs.values():
        connect(job)

    def armed():
        return all(len(metric_values(node.ndtraced, "ndtrace_job_usual_step_seconds")) == 2 for node in nodes)

    def reported():
        return sum(sum(metric_values(node.ndtraced, "ndtrace_automatic_reports_total")) for node in nodes) >= 2

    step_until(armed, "the usual step time", *jobs.values())
    assert not any(list(node.state.glob("*/part-*")) for node in nodes)
    step_until(reported, "the reports", *jobs.values(), late_ms=300)
    step_until(lambda: {process.do("cupti") for process in jobs["orderly"]} == {"detached"}, "CUPTI to go")

    captures = {}
    for name in jobs:
        (captures[name],) = nodes[2].json("status", "--job", name)["automatic_captures"]
    for node in nodes:
        held = sorted(part.parent.name for part in node.state.glob("*/part-*"))
        assert held == sorted(capture["recording"] for capture in captures.values())
    capture = captures["orderly"]
    assert "step time rose" in capture["reason"] and capture["problem"] is None
    kept = json.loads(Path(capture["report"]).with_suffix(".json").read_text())
    assert (kept["steps"]["count"], kept["findings"][0]["ranks"]) == (4, [1])
    assert capture["verdict"] == kept["verdict"][0]

    # What its owner sees, on a host that did not coordinate it.
    events = nodes[2].json("history", "--job", "orderly")["jobs"][0]["events"]
    finding = next(event for event in events if event["kind"] == "finding")
    assert (finding["culprits"][0]["host"], finding["report"]) == ("node1", capture["report"])
    worst = nodes[2].json("health")["hosts"][0]
    assert worst["host"] == "node1" and worst["findings"] > 0
    status = nodes[2].cli("status", "--job", "orderly").succeed().stdout
    assert capture["verdict"] in status
    command = re.search(r"ndtrace-cli (fetch .*)", status)[1]
    assert nodes[2].json(*command.split())["findings"][0]["ranks"] == [1]


def test_sampling_records_again_until_it_is_stopped_on_any_host(cluster):
    nodes = cluster.start(2)
    job = cluster.start_job()
    connect(job)
    assert "at least 5s" in nodes[1].cli("start", "--steps=3", "--every=1s").stderr
    first = nodes[1].start(2, "--steps=3", "--every=5s")["recording"]

    def reported():
        return [each for each in nodes[1].json("status")["automatic_captures"] if each["verdict"]]

    (sample,) = step_until(reported, "the second sample's report", job)
    assert sample["recording"] != first and "sample" in sample["reason"]
    assert [each["every_ns"] for each in nodes[0].json("jobs", "--all-hosts")["jobs"]] == [5 * 10**9] * 2
    assert nodes[1].json("fetch", "--recording", sample["recording"])["steps"]["count"] == 3
    nodes[1].stop()
    assert [each["every_ns"] for each in nodes[0].json("jobs", "--all-hosts")["jobs"]] == [0, 0]


def test_watch_shows_steps_rate_and_lag_until_the_job_ends(product):
    product.daemon()
    job = start_job(product, ranks=2)
    connect(job)
    watch = product.spawn([CLI, "status", "--watch", "--interval", "100ms", "--json"])
    text = product.spawn([CLI, "status", "--watch", "--interval", "100ms"])
    for _ in range(10):
        step(job, forward_ms=20)
    for _ in range(3):
        step(job[:1], forward_ms=20)

    def latest():
        return [rank for line in watch.stdout.split("\n")[-2:-1] for rank in json.loads(line)["ranks"]]

    watch.wait_for(lambda: [(r["steps"], r["lag_steps"]) for r in latest()] == [(13, 0), (10, 3)], "the lag")
    assert all(0 < rank["steps_per_second"] <= 55 for rank in latest())
    text.wait_for(lambda: re.search(r"watching +10 +[\d.]+ +3 ", text.stdout), "the lag in the table")
    for process in job:
        process.succeed()
    watch.succeed()
    assert [rank["state"] for rank in latest()] == ["exited"] * 2
    assert "\033" not in text.succeed().stdout
