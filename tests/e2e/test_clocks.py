"""Ranks get onto one clock, and the truth lies within the stated bound."""

import gzip
import json
import os
import random
from pathlib import Path

import pytest
from harness.clocks import BAD_LINK, NO_UDP, DriftingCluster, TwoHosts
from harness.fakes import FAKE_ENV, FAKE_JOB
from harness.product import Capture

SAMPLES = os.environ.get("NDTRACE_SAMPLE_TRACES")
needs_samples = pytest.mark.skipif(not SAMPLES, reason="NDTRACE_SAMPLE_TRACES does not name a folder of real traces")


def import_shifted(product, name, shifts_us):
    """Each rank's clock in the report, after its trace was moved by its shift."""
    folder = product.new_path("traces")
    folder.mkdir()
    for path in Path(SAMPLES, name).glob("*.gz"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        for event in trace["traceEvents"]:
            if "ts" in event:
                event["ts"] += shifts_us[trace["distributedInfo"]["rank"]]
        (folder / path.stem).write_text(json.dumps(trace))
    report = Capture(product, product.json("import", folder, "-o", product.new_path("capture"))["capture"]).report()
    assert report["quality"]["impossible_operations"] == 0
    return [rank["clock"] for rank in report["ranks"]]


@needs_samples
@pytest.mark.parametrize("most_us", [0, 12, 50_000])
@pytest.mark.parametrize("name", ["dlrm", "mesh-healthy"])
def test_shifts_added_to_real_traces_are_recovered(product, name, most_us):
    chance = random.Random(most_us)
    shifts_us = [chance.randint(-most_us, most_us) for _ in range(8)]
    for clock, shift_us in zip(import_shifted(product, name, shifts_us), shifts_us, strict=True):
        error_ns = abs(clock["offset_ns"] - (shifts_us[0] - shift_us) * 1000)
        print(f"error {error_ns} ns, {clock}")
        assert error_ns <= clock["bound_ns"]
        assert name != "dlrm" or error_ns <= 10_000
        assert most_us > 0 or error_ns == 0


@needs_samples
def test_sampled_steps_keep_their_clocks(product):
    capture = product.json("import", Path(SAMPLES, "ndtimeline/timeline-ST.json.gz"), "-o", product.new_path("capture"))
    assert {rank["clock"]["offset_ns"] for rank in Capture(product, capture["capture"]).report()["ranks"]} == {0}


def assert_truth_is_inside_the_bounds(drifting, capture):
    clocks = [rank["clock"] for rank in capture.report()["ranks"]]
    for rank, errors_ns in drifting.errors_ns(capture).items():
        assert clocks[rank]["source"] == "probes"
        assert max(errors_ns) <= clocks[rank]["bound_ns"]


@pytest.mark.parametrize("link", [None, BAD_LINK], ids=["quiet", "bad"])
def test_eight_drifting_hosts(cluster, link):
    drifting = DriftingCluster(cluster, 8, link)
    drifting.nodes[3].start(8)
    drifting.work(3)
    assert_truth_is_inside_the_bounds(drifting, drifting.nodes[5].stop())


def test_hosts_that_probe_a_relay_are_placed_through_it(cluster):
    drifting = DriftingCluster(cluster, 8, relay_hosts=3)
    drifting.nodes[3].start(8)
    drifting.work(2)
    drifting.nodes[3].ndtraced.kill()
    drifting.nodes[3].launch(peer_listen=f"0.0.0.0:{cluster.port}", relay_hosts=3)
    assert_truth_is_inside_the_bounds(drifting, drifting.nodes[5].stop())


def test_the_bound_covers_the_time_after_the_reference_died(cluster):
    drifting = DriftingCluster(cluster, 3)
    reference = drifting.nodes.pop()
    reference.start(3)
    drifting.job.pop()
    drifting.work(1)
    reference.ndtraced.kill()
    drifting.work(2)
    assert_truth_is_inside_the_bounds(drifting, drifting.nodes[0].stop())


def all_reduce_together(job):
    """The fake NCCL waits for no peer, so the kernel is long enough for the ranks to meet in it."""
    for rank, process in enumerate(job):
        process.do(f"comm 7 {rank} {len(job)}", "eager 1")
    for process in job:
        process.send("nccl 7 1500000 AllReduce:1024")
    for process in job:
        process.do("eager 1")


def test_operations_stand_in_when_udp_is_blocked(cluster):
    drifting = DriftingCluster(cluster, 2, NO_UDP)
    drifting.nodes[0].start(2)
    all_reduce_together(drifting.job)
    report = drifting.nodes[0].stop().report()
    clock = report["ranks"][1]["clock"]
    assert clock["source"] == "operations"
    assert abs(clock["offset_ns"] - (drifting.offsets_s[0] - drifting.offsets_s[1]) * 10**9) <= clock["bound_ns"]
    assert any("Allow UDP" in warning for warning in report["quality"]["warnings"])


def test_probes_recover_a_shifted_clock(cluster):
    hosts = TwoHosts(cluster, ranks=2, env=FAKE_ENV)
    job = hosts.start_under_daemons([FAKE_JOB])
    hosts.wait_for_ranks(job)
    hosts.second.start(2)
    all_reduce_together(job)
    hosts.check("probes", hosts.first.stop())


def test_two_runs_into_one_folder_give_one_report(cluster):
    hosts = TwoHosts(cluster, ranks=2, env=FAKE_ENV)
    job = hosts.start_under_runs([FAKE_JOB])
    all_reduce_together(job)
    for process in job:
        process.succeed()
    hosts.check("operations")
