"""Training jobs that overlap communication with compute keep that overlap while they are recorded."""

import os
from statistics import mean, median

import pytest
from harness.gpu import TimedJob
from harness.product import Capture

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}
ROUNDS, STEPS = 3, 13
JOBS = {
    "ddp": {"dp": 4, "data_parallel": "ddp", "bucket_mib": 8, "layers": 6, "sequences": 16},
    "fsdp": {"dp": 4, "layers": 6, "sequences": 16},
}


def overlap(capture):
    return mean(rank["overlap_ratio"] for rank in capture.report()["ranks"])


@pytest.mark.alone
@pytest.mark.mps
@pytest.mark.parametrize("name", JOBS)
def test_step_time_and_overlap_are_those_of_the_untraced_job(product, name):
    assert "CUDA_MPS_PIPE_DIRECTORY" in os.environ, "run these tests with tests/gpu/run.sh"
    product.daemon()
    job = ("transformer.py", JOBS[name])
    untraced = TimedJob(product, "untraced", *job, traced=False, env=ONE_QUEUE)
    recorded = TimedJob(product, "recorded", *job, env=ONE_QUEUE)
    # Timing events remove the overlap, so this job shows what a tracer that did harm would cost.
    events = TimedJob(product, "events", *job, traced=False, env={**ONE_QUEUE, "TORCH_NCCL_ENABLE_TIMING": 1})
    jobs = [untraced, recorded, events]
    for job in jobs:
        job.begin(5)
    for job in jobs:
        job.times_s()

    times_s, captures = {job.name: [] for job in jobs}, []
    for _ in range(ROUNDS):
        times_s["untraced"].append(untraced.run(STEPS))
        steps_s, capture = recorded.record(STEPS)
        times_s["recorded"].append(steps_s)
        captures.append(capture)
        times_s["events"].append(events.run(STEPS))
    traces, profiled = product.new_path("traces"), Capture(product, product.new_path("capture"))
    traces.mkdir()
    untraced.run(STEPS, {rank: {"profile": str(traces / f"{rank}.json")} for rank in range(4)})
    for job in jobs:
        job.finish()
    product.cli("import", traces, "-o", profiled.path).succeed()

    step_s = {arm: median(sum(rounds, [])) for arm, rounds in times_s.items()}
    for arm, rounds in times_s.items():
        print(f"\n{name}, {arm}: {1000 * step_s[arm]:.1f} ms; by round", [round(1000 * median(r), 1) for r in rounds])
    ours, theirs = [overlap(capture) for capture in captures], overlap(profiled)
    print(f"{name}, overlap: recorded {[round(ratio, 3) for ratio in ours]}, under torch.profiler {theirs:.3f}")
    assert theirs > 0.2, "the job does not overlap"
    assert step_s["events"] > 1.06 * step_s["untraced"], "a loss of overlap would not show"
    assert step_s["recorded"] == pytest.approx(step_s["untraced"], rel=0.03)
    assert mean(ours) == pytest.approx(theirs, abs=0.05)
