"""Nobody asks for a recording, and the daemon's report names the slow rank all the same."""

import json
from pathlib import Path

import pytest
from harness.gpu import training_in_turn
from harness.prometheus import SERVE_METRICS, metric_values

pytestmark = pytest.mark.turns


def test_a_slowdown_planted_mid_run_is_reported_unattended(product):
    daemon = product.daemon("--auto-capture=100%", SERVE_METRICS)
    # The fault adds 200 ms to a step: it comes in each of two layers, for each of two microbatches.
    with training_in_turn(product, dp=4, data_parallel="ddp", microbatches=2, fault_ms=50) as job:
        usual = job.process.wait_for(lambda: metric_values(daemon, "ndtrace_job_usual_step_seconds"), "the usual step")
        print(f"\nUsual step time: {usual} s")
        assert not list(product.state.glob("*/part-*")), "the healthy job was recorded"
        job.plant("slow-gpu", 2)
        job.process.wait_for(lambda: any(metric_values(daemon, "ndtrace_automatic_reports_total")), "the report")
        (capture,) = product.json("status")["automatic_captures"]

    print(capture)
    assert capture["problem"] is None
    report = json.loads(Path(capture["report"]).with_suffix(".json").read_text())
    blamed = [(finding["kind"], finding["ranks"]) for finding in report["findings"] if finding["ranks"]]
    assert blamed[:1] == [("slow_gpu", [2])]
    assert len(list(product.state.glob("*/part-*"))) == 1
