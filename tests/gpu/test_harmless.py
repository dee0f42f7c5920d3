"""Tracing changes neither a job's overlap nor its results."""

import json

import pytest
from harness.gpu import WITH_MPS, Training, kernels_program, torchrun
from harness.processes import wait_until
from harness.product import CLI, Capture

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}


@pytest.mark.alone
def test_two_kernels_still_overlap(product):
    untraced = product.spawn([kernels_program(), "pair 5000", "timed-pair 5000"], ONE_QUEUE).succeed()
    untraced_us, control_us = map(float, untraced.answers())
    capture, traced = product.run([kernels_program(), "pair 5000"], env=ONE_QUEUE)
    traced_us = float(traced.answers()[0])
    print(f"\nuntraced {untraced_us:.0f} us, traced {traced_us:.0f} us, with timing events {control_us:.0f} us")
    assert untraced_us == pytest.approx(5000, rel=0.1)
    assert traced_us == pytest.approx(untraced_us, rel=0.05)
    assert control_us == pytest.approx(2 * untraced_us, rel=0.1)

    (rank,) = capture.report()["ranks"]
    (kernel,) = rank["top_kernels"]
    assert rank["compute_ns"] / kernel["total_ns"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.alone
def test_an_all_reduce_beside_a_product_keeps_its_time(product):
    def medians(*tracer):
        file = product.new_path("medians", ".json")
        product.spawn([WITH_MPS, *tracer, *torchrun(2, "overlap.py", file)], ONE_QUEUE).succeed()
        return json.loads(file.read_text())

    capture = Capture(product, product.new_path("capture"))
    untraced, traced = medians(), medians(CLI, "run", "-o", capture.path, "--")
    overlap = capture.report()["ranks"][0]["overlap_ratio"]
    print(f"\nuntraced {untraced}\ntraced {traced}\noverlap in the report {overlap:.2f}")
    in_turn_s = untraced["all_reduce_s"] + untraced["product_s"]
    assert in_turn_s > 1.05 * untraced["both_s"], "a loss of overlap would not show"
    assert traced["both_s"] == pytest.approx(untraced["both_s"], rel=0.05)
    assert overlap > 0


def wait_for_spooled_kernels(product):
    def spooled():
        report = product.poll("report", product.spooled().path)
        return report and report["ranks"] and all(rank["kernels"] for rank in report["ranks"])

    wait_until(spooled, "kernels to reach the daemon's disk", timeout_s=20)


def test_training_is_the_same_with_no_daemon_or_a_killed_one(product):
    daemon = product.daemon()
    layout = {"dp": 2, "data_parallel": "ddp", "steps": 12}
    untraced = Training(product, traced=False, **layout)
    no_daemon = Training(product, env={"NDTRACE_RUNTIME_DIR": product.scratch / "empty"}, **layout)
    orphan = Training(product, pause_at="2,6", **layout)
    orphan.wait_for_steps(2)
    product.wait_for_ranks(orphan.process, 2)
    product.start(2)
    orphan.resume(2)
    orphan.wait_for_steps(6)
    wait_for_spooled_kernels(product)
    daemon.kill()
    orphan.resume(6)

    expected = untraced.process.succeed().stdout
    assert expected.count("loss") == 12
    assert no_daemon.process.succeed().stdout == expected
    assert orphan.process.succeed().stdout == expected
    assert [rank["kernels"] > 0 for rank in product.spooled().report()["ranks"]] == [True, True]


@pytest.mark.parametrize("daemon_runs", [False, True], ids=["no_daemon", "daemon_killed"])
def test_output_and_exit_code_are_kept(product, daemon_runs):
    before, after = ["eager 1000"], ["graph 100 200", "eager 1000", "count", "exit 7"]
    untraced = product.spawn([kernels_program(), *before, *after])
    daemon = product.daemon() if daemon_runs else None
    job = product.inject([kernels_program()], {"NDTRACE_START": None if daemon else 1})
    if daemon:
        product.wait_for_ranks(job, 1)
        product.start(1)
    job.do(*before)
    if daemon:
        wait_for_spooled_kernels(product)
        daemon.kill()
    job.send(*after)
    assert (job.wait(), untraced.wait()) == (7, 7)
    assert (job.stdout, job.stderr) == (untraced.stdout, untraced.stderr)
    if daemon:
        assert 0 < product.spooled().report()["ranks"][0]["kernels"] <= 1000
