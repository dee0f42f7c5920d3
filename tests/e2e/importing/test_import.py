"""`import` on small traces that are made up here."""

import gzip
import json

import pytest
from harness.product import Capture, assert_complete
from harness.traces import STEPS, kineto, ndtimeline


@pytest.fixture
def traces(tmp_path):
    folder = tmp_path / "traces"
    folder.mkdir()
    (folder / "a.json").write_text(json.dumps(kineto(0)))
    return folder


def imported(product, *inputs):
    summary = product.json("import", *inputs, "-o", product.new_path("capture"))
    return summary, Capture(product, summary["capture"])


def test_kineto_traces_become_a_job(product, traces):
    pretty = json.dumps(kineto(1), indent=2, sort_keys=True).replace("\n", "\r\n")
    (traces / "b.json").write_bytes(gzip.compress(pretty.encode("utf-8-sig")))
    (traces / "train.log").write_text("[rank0]: loss 2.3\n")
    (traces / "config.json").write_text('{"layers": [1, 2]}')
    summary, capture = imported(product, traces, traces / "a.json")
    assert [entry["file"] for entry in summary["passed_over"]] == [f"{traces}/config.json", f"{traces}/train.log"]
    assert [(rank["kernels"], rank["operations"]) for rank in summary["ranks"]] == [(4 * STEPS, STEPS)] * 2

    report = capture.report()
    assert_complete(report, 2)
    assert report["mesh"]["axes"] == {"pp": 1, "dp": 2, "tp": 1}
    assert report["steps"]["count"] == STEPS
    for rank in report["ranks"]:
        assert rank["host"] == f"node{rank['rank']}"
        assert rank["compute_ns"] == STEPS * 320_125
        assert rank["phases"]["backward-compute"]["total_ns"] == STEPS * 200_000
        assert rank["phases"]["grads-all-reduce"]["count"] == STEPS


def test_ndtimeline_keeps_its_mesh_steps_and_phases(product, tmp_path):
    (tmp_path / "timeline.json").write_text(json.dumps(ndtimeline()))
    summary, capture = imported(product, tmp_path / "timeline.json")
    assert "6 span(s) have a negative duration, which was set to zero" in summary["notes"]
    assert "6 span(s) have a duration of zero" in summary["notes"]

    report = capture.report()
    assert report["mesh"]["axes"] == {"pp": 2, "dp": 2, "tp": None}
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (STEPS, 2)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 2, 4, 6]
    for rank in report["ranks"]:
        assert rank["unattributed_kernels"] == 0
        assert rank["phases"]["forward-compute"]["total_ns"] == 2 * STEPS * 100_000
        assert rank["phases"]["backward-send" if rank["coords"]["pp"] else "forward-send"]["count"] == 2 * STEPS


def encoded(trace):
    return json.dumps(trace).encode()


REFUSED = {
    "cut": (encoded(kineto(1))[:-300], "is cut off"),
    "cut_gzip": (gzip.compress(encoded(kineto(1)))[:-4], "is cut off"),
    "bad_checksum": (gzip.compress(encoded(kineto(1)))[:-8] + bytes(8), "damaged gzip"),
    "empty": (b"", "is empty"),
    "malformed": (encoded(kineto(1)).replace(b'"name": "gemm"', b'"name" "gemm"'), "b.json is "),
    "same_rank": (encoded(kineto(0)), "are both of rank 0"),
    "other_job": (encoded(kineto(1, world_size=4)), "one job at a time"),
    "no_rank": (encoded(kineto(1)["traceEvents"]), "does not state its rank"),
    "huge_rank": (encoded(kineto(131072)), "between 0 and 131071"),
    "deep": (b'{"traceEvents": [{"a": ' + b"[" * 100_000, "deeper than 64"),
    "mixed": (encoded(ndtimeline()), "one at a time"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_trace_is_named_and_nothing_is_left(product, traces, tmp_path, case):
    content, message = REFUSED[case]
    (traces / "b.json").write_bytes(content)
    process = product.cli("import", traces, "-o", tmp_path / "new/capture")
    assert process.exit_code == 1
    assert str(traces / "b.json") in process.stderr and message in process.stderr
    assert not (tmp_path / "new").exists()


def test_a_named_file_must_be_a_trace_within_the_limit(product, traces, tmp_path):
    (traces / "notes.txt").write_text("hello")
    with open(traces / "huge.json", "wb") as sparse:
        sparse.truncate(17 << 30)
    for name, message in [("notes.txt", "is not JSON"), ("huge.json", "16 GiB"), ("absent.json", "No such file")]:
        process = product.cli("import", traces / name, "-o", tmp_path / "capture")
        assert process.exit_code == 1 and name in process.stderr and message in process.stderr
    (traces / "huge.json").unlink()


def test_a_capture_is_not_overwritten(product, traces):
    _, capture = imported(product, traces)
    before = sorted(capture.path.rglob("*"))
    process = product.cli("import", traces, "-o", capture.path)
    assert process.exit_code == 1 and "holds a capture already" in process.stderr
    assert sorted(capture.path.rglob("*")) == before
