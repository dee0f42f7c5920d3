"""The mesh, steps, phases and names of operations are inferred rightly from real jobs."""

import json

import pytest
from harness.gpu import Training, torchrun, training
from harness.product import assert_complete

LAYOUTS = {
    "pp2_dp2_tp2": {"pp": 2, "dp": 2, "tp": 2, "microbatches": 4},
    "pp4_tp2": {"pp": 4, "tp": 2, "microbatches": 6},
    "ddp": {"dp": 4, "data_parallel": "ddp", "microbatches": 1},
    "fsdp_tp": {"dp": 2, "tp": 2, "microbatches": 2},
    "gpipe_dp2": {"pp": 2, "dp": 2, "schedule": "gpipe", "microbatches": 3},
    "interleaved": {"pp": 2, "schedule": "interleaved", "microbatches": 4},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_is_inferred_with_no_hint(product, name):
    layout = LAYOUTS[name]
    pp, dp, tp = (layout.get(axis, 1) for axis in ("pp", "dp", "tp"))
    capture, _ = product.run(training(steps=8, **layout))
    report = capture.report()
    assert_complete(report, ranks=pp * dp * tp)
    assert (report["mesh"]["axes"], report["mesh"]["source"]) == ({"pp": pp, "dp": dp, "tp": tp}, "inferred")
    coordinates = [{"pp": p, "dp": d, "tp": t} for p in range(pp) for d in range(dp) for t in range(tp)]
    assert [rank["coords"] for rank in report["ranks"]] == coordinates
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (8, layout["microbatches"])


def test_inferred_phases_agree_with_declared_ones(product):
    product.daemon()
    # Large enough for the GPU to set the pace, as it does in real training.
    job = Training(product, pp=2, hidden=2048, tokens=1024, layers=4, nvtx=True, steps=9, pause_at="2,8")
    job.wait_for_steps(2)
    product.wait_for_ranks(job.process, 2)
    product.start(2)
    job.resume(2)
    job.wait_for_steps(8)
    capture = product.stop()
    job.resume(8)
    job.process.succeed()

    declared, inferred = capture.report(), capture.report("--ignore-ranges")
    assert_complete(declared, ranks=2)
    assert declared["steps"]["count"] == 6
    for ours, theirs in zip(inferred["ranks"], declared["ranks"], strict=True):
        for phase in ("forward-compute", "backward-compute"):
            print(f"rank {ours['rank']} {phase}: inferred {ours['phases'][phase]}, declared {theirs['phases'][phase]}")
            assert ours["phases"][phase]["count"] == theirs["phases"][phase]["count"] == 6 * 4
            assert ours["phases"][phase]["total_ns"] == pytest.approx(theirs["phases"][phase]["total_ns"], rel=0.02)
    for phases in capture.slices("phase").values():
        forward = [phase["args"] for phase in phases if phase["name"].startswith("forward-compute")]
        assert {phase["source"] for phase in forward} == {"declared"}
        assert len({(phase["step"], phase["microbatch"]) for phase in forward}) == 6 * 4


def test_barriers_scalars_and_replayed_collectives_are_named(product):
    capture, _ = product.run(torchrun(2, "logged_calls.py", "barriers", product.folder))
    assert_complete(capture.report(), ranks=2)
    slices = capture.slices("nccl")
    for rank in range(2):
        log = [entry for (entry,) in json.loads((product.folder / f"calls.{rank}.json").read_text())]
        kernels = [kernel["args"] for kernel in slices[rank]]
        recorded = [[(o["function"], o["bytes"]) for o in kernel["operations"]] for kernel in kernels]
        assert recorded == [[(entry["function"], entry["bytes"])] for entry in log]
        labels = [kernel["label"] for kernel, entry in zip(kernels, log) if "label" in entry]
        assert labels == [entry["label"] for entry in log if "label" in entry]


@pytest.mark.parametrize("layout", [{}, {"dp": 2, "data_parallel": "ddp"}], ids=["one_gpu", "ddp"])
def test_a_window_of_steps_has_exactly_those_steps(product, layout):
    capture, process = product.run(training(steps=100, **layout), "--skip-steps", "3", "--steps", "5")
    assert "step 99 loss" in process.stdout
    report = capture.report()
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (5, 4)
