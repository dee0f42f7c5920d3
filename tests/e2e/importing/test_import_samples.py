"""Real traces with known answers. They are not in the repository; docs/guide/contributing.md lists them."""

import gzip
import json
import os
from pathlib import Path

import pytest
from harness.product import Capture, assert_complete

SAMPLES = os.environ.get("NDTRACE_SAMPLE_TRACES")
pytestmark = pytest.mark.skipif(not SAMPLES, reason="NDTRACE_SAMPLE_TRACES does not name a folder of real traces")

# By Holistic Trace Analysis: kernels; span, idle and compute in microseconds; overlap in percent.
DLRM = [
    (245, 13009, 6419, 1034, 4.50),
    (310, 18749, 6428, 1246, 2.47),
    (246, 11350, 7046, 1068, 7.88),
    (315, 18853, 8145, 1240, 3.31),
    (251, 16589, 8887, 1126, 0.56),
    (245, 16392, 9121, 1041, 0.64),
    (246, 11410, 7051, 1051, 7.56),
    (246, 10967, 8308, 1059, 9.51),
]


def report_of(product, traces):
    return Capture(product, product.json("import", traces, "-o", product.new_path("capture"))["capture"]).report()


def without_descriptions(source, target):
    def strip(members):
        return {key: value for key, value in members if key not in ("pg_desc", "Process Group Description")}

    target.mkdir()
    for path in source.glob("*.gz"):
        (target / path.stem).write_text(
            json.dumps(json.loads(gzip.decompress(path.read_bytes()), object_pairs_hook=strip))
        )
    return target


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize("name", ["mesh-healthy", "mesh-slow-gpu"])
def test_mesh(product, tmp_path, name, described):
    traces = Path(SAMPLES, name)
    report = report_of(product, traces if described else without_descriptions(traces, tmp_path / "traces"))
    assert_complete(report, 8)
    assert report["quality"]["inferred_communication_kernels"] == []
    assert report["mesh"]["axes"] == {"pp": 2, "dp": 2, "tp": 2}
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (6, 4)
    for number, rank in enumerate(report["ranks"]):
        assert rank["coords"] == {"pp": number // 4, "dp": number // 2 % 2, "tp": number % 2}
        assert rank["kernels"] == (1196 if number < 4 else 1418)
        assert rank["phases"]["barrier"]["count"] == 1
        expected_ms = 297 if (name, number) == ("mesh-slow-gpu", 5) else 103
        assert rank["compute_ns"] / 1e6 == pytest.approx(expected_ms, abs=1.5)


def with_unknown_names(source, target):
    """Takes away all that describes the communication kernels, and gives them names that no library has."""
    target.mkdir()
    for path in source.glob("*.gz"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        events = [e for e in trace["traceEvents"] if not e["name"].startswith(("record_param_comms", "nccl:"))]
        for kernel in events:
            if kernel.get("cat") == "kernel" and kernel["name"].startswith("nccl"):
                kernel["name"] = "stage_b" if "SendRecv" in kernel["name"] else "stage_a"
                kernel["args"] = {key: kernel["args"][key] for key in ("device", "stream", "correlation", "grid")}
        (target / path.stem).write_text(json.dumps(trace | {"traceEvents": events}))
    return target


def test_communication_under_unknown_names_does_not_hide_the_straggler(product, tmp_path):
    report = report_of(product, with_unknown_names(Path(SAMPLES, "mesh-slow-gpu"), tmp_path / "traces"))
    assert (report["findings"][0]["kind"], report["findings"][0]["ranks"]) == ("slow_gpu", [5])
    assert report["ranks"][5]["compute_ns"] / 1e6 == pytest.approx(297, abs=1.5)
    assert report["quality"]["inferred_communication_kernels"] == ["stage_a", "stage_b"]


def test_dlrm(product):
    report = report_of(product, Path(SAMPLES, "dlrm"))
    assert_complete(report, 8)
    assert report["mesh"]["axes"] == {"pp": 1, "dp": 8, "tp": 1}
    assert report["steps"]["count"] == 1
    for rank, expected in zip(report["ranks"], DLRM):
        times = (rank[key] / 1000 for key in ("span_ns", "idle_ns", "compute_ns"))
        assert (rank["kernels"], *times, round(100 * rank["overlap_ratio"], 2)) == expected


@pytest.mark.parametrize(
    "name, axes, ranks, steps, microbatches",
    [("ST", {"pp": 4, "dp": 2, "tp": 1}, 8, 32, 4), ("AR", {"pp": 4, "dp": 4, "tp": 4}, 16, 44, 32)],
)
def test_ndtimeline(product, name, axes, ranks, steps, microbatches):
    report = report_of(product, Path(SAMPLES, f"ndtimeline/timeline-{name}.json.gz"))
    assert report["mesh"]["axes"] == axes
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (steps, microbatches)
    assert [rank["unattributed_kernels"] for rank in report["ranks"]] == [0] * ranks
    for rank in report["ranks"]:
        assert rank["phases"]["forward-compute"]["count"] == steps * microbatches


@pytest.mark.parametrize("name, findings", [("mesh-healthy", []), ("mesh-slow-gpu", [("slow_gpu", [5])])])
def test_only_the_slow_rank_is_blamed(product, name, findings):
    report = report_of(product, Path(SAMPLES, name))
    assert [(finding["kind"], finding["ranks"]) for finding in report["findings"]] == findings
    assert report["what_if"]["replay_error"] <= 0.03


@pytest.mark.parametrize(
    "name, published, kind, stage", [("ST", 1.179, "stage_imbalance", 3), ("AR", 1.973, "slow_gpu", 0)]
)
def test_published_slowdowns(product, name, published, kind, stage):
    report = report_of(product, Path(SAMPLES, f"ndtimeline/timeline-{name}.json.gz"))
    print(f"{name}: slowdown {report['what_if']['slowdown']:.3f}, replay error {report['what_if']['replay_error']:.1%}")
    assert report["what_if"]["slowdown"] == pytest.approx(published, rel=0.03)
    first = report["findings"][0]
    assert first["kind"] == kind
    assert {rank["coords"]["pp"] for rank in report["ranks"] if rank["rank"] in first["ranks"]} == {stage}
    assert "unknown" not in first["summary"]
