"""Planted faults are named first, and healthy jobs are not blamed."""

import pytest
from harness.gpu import WITH_MPS, torchrun, training_in_turn
from harness.product import CLI, Capture

# Each with the rank that gets the faults, if any does.
JOBS = {
    "pp2_dp2_tp2": ({"pp": 2, "dp": 2, "tp": 2}, 5),
    "ddp": ({"dp": 4, "data_parallel": "ddp", "microbatches": 2}, 2),
    "fsdp_tp": ({"dp": 2, "tp": 2, "microbatches": 2}, 1),
    "pp4_tp2": ({"pp": 4, "tp": 2}, None),
    "gpipe_dp2": ({"pp": 2, "dp": 2, "schedule": "gpipe"}, None),
}


@pytest.mark.turns
@pytest.mark.parametrize("name", JOBS)
def test_a_planted_fault_is_named_first_and_a_healthy_job_has_none(product, name):
    layout, culprit = JOBS[name]
    product.daemon()
    captures = {}
    # A delay that is short beside the sockets' own costs the step nothing, and rightly gets no finding.
    with training_in_turn(product, fault_ms=20, **layout) as job:
        for fault in ["none"] if culprit is None else ["none", "slow-gpu", "slow-host"]:
            job.plant(fault, culprit)
            job.advance(2)
            product.start(job.ranks)
            job.advance(10)
            captures[fault] = product.stop()
    reports = {fault: capture.report() for fault, capture in captures.items()}
    for fault, report in reports.items():
        print(f"\n{fault}: {report['verdict'][0]} Replay error {report['what_if']['replay_error']:.2%}")

    for fault, report in reports.items():
        assert report["what_if"]["replay_error"] <= 0.03
        blamed = [(finding["kind"], finding["ranks"]) for finding in report["findings"] if finding["ranks"]]
        assert blamed == [] if fault == "none" else blamed[:1] == [(fault.replace("-", "_"), [culprit])], fault


@pytest.mark.alone
def test_diff_shows_the_overlap_that_timing_events_remove(product):
    captures = []
    for timing in (None, 1):
        captures.append(Capture(product, product.new_path("capture")))
        job = torchrun(2, "overlap.py", product.new_path("medians", ".json"))
        env = {"CUDA_DEVICE_MAX_CONNECTIONS": 1, "TORCH_NCCL_ENABLE_TIMING": timing}
        product.spawn([WITH_MPS, CLI, "run", "-o", captures[-1].path, "--", *job], env).succeed()
    diff = product.json("diff", *(capture.path for capture in captures))
    print(f"\n{diff['summary']} {diff['overlap_ratio']}")
    assert diff["overlap_ratio"]["after"] < diff["overlap_ratio"]["before"] / 2
    assert {"name": "TORCH_NCCL_ENABLE_TIMING", "before": "", "after": "1"} in diff["settings"]
    assert [finding["kind"] for finding in captures[1].report()["findings"]].count("lost_overlap") == 1
