"""Reports on real frameworks' jobs, against their own flags and logs. docs/guide/contributing.md lists the folders."""

import os
from collections import Counter
from pathlib import Path

import pytest
from harness.product import ROOT, Capture, assert_warns

FRAMEWORKS = os.environ.get("NDTRACE_SAMPLE_CAPTURES")
CASES = os.environ.get("NDTRACE_SAMPLE_CASES")
PYTORCH = ROOT / "tests/captures/pytorch"
needs_frameworks = pytest.mark.skipif(not FRAMEWORKS, reason="NDTRACE_SAMPLE_CAPTURES does not name a folder")
needs_cases = pytest.mark.skipif(not CASES, reason="NDTRACE_SAMPLE_CASES does not name a folder")

MESH_3D = {"pp": 2, "dp": 2, "tp": 2}
# The mesh, the steps that ran, microbatches and schedule.
LAYOUTS = {
    "megatron-3d": (MESH_3D, 10, 4, "1f1b"),
    "megatron-interleaved": ({"pp": 4, "dp": 2}, 12, 8, "interleaved"),
    "megatron-moe": ({"pp": 2, "dp": 4, "ep": 4}, 8, 4, "1f1b"),
    "titan-dualpipe": ({"pp": 4}, 7, 8, "dualpipe"),
    "titan-hsdp-cp": ({"dp": 4, "cp": 2}, 7, 1, None),
    "finetune-even": ({"dp": 4}, 24, 2, None),
    "finetune-pauses": ({"dp": 4}, 30, 2, None),
    "finetune-ragged": ({"dp": 4}, 24, 2, None),
    "finetune-slow-loader": ({"dp": 4}, 24, 2, None),
    "jax": ({"dp": 2, "tp": 2}, 12, None, None),
    "serve": ({"tp": 4}, 162, None, None),
    "zero2-offload": ({"dp": 4}, 8, 3, None),
    "small-healthy": (MESH_3D, 10, 4, "1f1b"),
}
# The first finding's kind and ranks, and the saving that a run without the fault showed.
FAULTS = {
    "finetune-pauses": ("slow_host", [1], 0.34),
    "finetune-slow-loader": ("slow_host", [2], 0.76),
    "finetune-ragged": ("data_imbalance", [], None),
}
INTERLUDES = {
    "megatron-interleaved": ["evaluation"] * 2,
    "finetune-ragged": ["evaluation", "checkpoint"] * 2,
}
RENAMED = ("multimem", "one-shot", "two-shot", "userbuffers", "dpsk", "lower-case")
SAVED_ODDLY = ("08-merged", "09-named-by-host", "10-two-cycles", "11-unescaped-backslash", "11-unescaped-quote")
SAVED_ODDLY += ("12-tar-gz/traces.tar.gz", "12-zip/traces.zip")
# The first finding, and the mesh where the trace shows one.
CASE_ANSWERS = {
    "01-begun-late": (("slow_gpu", [0], None), {"dp": 4}),
    "02-comms-invented-ddp": (("slow_gpu", [0], None), None),
    **{f"02-comms-{family}": (("slow_gpu", [5], None), None) for family in RENAMED},
    "03-slow-host-before-step": (("slow_host", [0], 0.372), {"dp": 4}),
    "03-slow-host-between-kernels": (("slow_host", [0], 0.379), {"dp": 4}),
    "04-extra-kernels": (("slow_gpu", [0], None), None),
    "05-wild-time-healthy": (None, MESH_3D),
    "05-wild-time-slow-gpu": (("slow_gpu", [5], None), MESH_3D),
    "06-mostly-idle": (None, {"dp": 4}),
    "07-embedding-imbalance": (("data_imbalance", [0], None), {"dp": 4}),
    **{case: (("slow_gpu", [5], None), MESH_3D) for case in SAVED_ODDLY},
    "13-serving": (None, {"tp": 4}),
    "14-local-peers": (("slow_gpu", [5], None), MESH_3D),
}


def axes(report):
    return {axis: size for axis, size in report["mesh"]["axes"].items() if size != 1}


def assert_verdict(report, fault):
    findings = report["findings"]
    blamed = {rank for f in findings if f["kind"] in ("slow_gpu", "slow_host", "slow_link") for rank in f["ranks"]}
    kind, ranks, saving = fault or (None, [], None)
    assert sorted(blamed) == (ranks if kind != "data_imbalance" else [])
    if kind:
        assert (findings[0]["kind"], findings[0]["ranks"]) == (kind, ranks)
    if saving:
        assert findings[0]["saving"] == pytest.approx(saving, abs=0.04)
    assert ((report["what_if"] or {}).get("slowdown") or 1) >= 0.99


def rows(product, path, query):
    return [tuple(row.values()) for row in product.json("sql", path, query)["rows"]]


@needs_frameworks
@pytest.mark.parametrize("job", LAYOUTS)
def test_a_framework_gets_its_layout_and_verdict(product, job):
    report = Capture(product, Path(FRAMEWORKS, job)).report()
    mesh, ran, microbatches, schedule = LAYOUTS[job]
    steps = report["steps"]
    assert axes(report) == mesh
    assert steps["count"] in (ran - 1, ran)  # The first may be one with the start-up.
    assert (steps["microbatches"], steps["schedule"]) == (microbatches, schedule)
    assert [interlude["kind"] for interlude in report["interludes"]] == INTERLUDES.get(job, [])
    assert_verdict(report, FAULTS.get(job))
    assert report["quality"]["inferred_communication_kernels"] == []
    if job.startswith("finetune"):
        assert steps["warm_up"] == 0
    if job == "serve":  # The warm-up pass counts as a prefill.
        assert Counter(step["kind"] for step in steps["list"]) == {"prefill": 7, "decode": 155}


@needs_frameworks
def test_a_declared_context_axis_is_not_called_experts(product):
    report = Capture(product, Path(FRAMEWORKS, "titan-hsdp-cp")).report("--mesh", "dp=4,cp=2")
    assert {link["axis"] for link in report["bandwidth"]} == {"dp", "cp"}


@needs_frameworks
def test_an_optimizer_on_the_cpu_is_no_forward_pass(product):
    query = "SELECT phase, median(idle_host_ns) FROM phases WHERE phase IN ('optimizer', 'forward-compute') GROUP BY 1"
    idle_ns = dict(rows(product, Path(FRAMEWORKS, "zero2-offload"), query))
    assert idle_ns["optimizer"] > 50e6 > 10e6 > idle_ns["forward-compute"]


@needs_cases
@pytest.mark.parametrize("case", CASE_ANSWERS)
def test_an_awkward_trace_gets_its_verdict(product, case):
    imported = product.json("import", Path(CASES, case), "-o", product.new_path("capture"))
    report = Capture(product, imported["capture"]).report()
    fault, mesh = CASE_ANSWERS[case]
    assert_verdict(report, fault)
    assert mesh is None or axes(report) == mesh
    if case.startswith("02") and len(report["ranks"]) == 8:
        assert report["ranks"][5]["compute_ns"] == pytest.approx(297e6, abs=3e6)
    if case.startswith("03"):
        assert report["what_if"]["slowdown"] == pytest.approx(1 / (1 - fault[2]), abs=0.1)
    if case.startswith("05"):
        assert "inconclusive" not in report["verdict"][0].lower()
    if case.startswith("06"):
        assert report["largest_cost"]["kind"] == "idle"
    if case in SAVED_ODDLY:
        assert (len(report["ranks"]), report["steps"]["count"]) == (8, 12 if case.startswith("10") else 6)
    if case.startswith("13"):
        assert report["steps"]["count"] == 3


def passes(product, path, rank):
    """One step's passes as PyTorch prints a schedule: the chunk, then F, B, I or W, then the microbatch."""
    query = f"""SELECT chunk, gradients, microbatch FROM phases
        WHERE rank = {rank} AND step = 4 AND phase IN ('forward-compute', 'backward-compute') ORDER BY start_ns"""
    letters = {None: "F", "all": "B", "inputs": "I", "weights": "W"}
    return [f"{chunk}{letters[half]}{microbatch}" for chunk, half, microbatch in rows(product, path, query)]


@pytest.mark.parametrize(
    "job, schedule, last_rank_begins",
    [
        ("looped-bfs-pp2", "looped-bfs", "0F0 0F1 0F2 0F3 0F4 0F5 1F0"),
        ("interleaved-zero-bubble-pp2", "zero-bubble", "0F0 0F1 1F0 1I0 1F1 1I1 1W0"),
        ("zbv-pp2", "zero-bubble", "0F0 1F0 0F1 1F1 1I0 1W0 0F2 0I0 0W0"),
        ("dualpipe-v-pp2", "dualpipe", "0F0 1F0 0F1 1F1 0F2 1B0 1F2 0B0"),
    ],
)
def test_pytorchs_schedules_are_named_and_numbered(product, job, schedule, last_rank_begins):
    steps = Capture(product, PYTORCH / job).report()["steps"]
    assert (steps["schedule"], steps["microbatches"]) == (schedule, 6)
    for rank in (0, 1):
        found = passes(product, PYTORCH / job, rank)
        for letters in ("F", "BI"):
            numbers = sorted(each[0] + each[2] for each in found if each[1] in letters)
            assert numbers == [f"{chunk}{microbatch}" for chunk in range(2) for microbatch in range(6)]
        assert sorted(p.replace("W", "I") for p in found if "W" in p) == sorted(p for p in found if "I" in p)
    assert " ".join(found).startswith(last_rank_begins)


@pytest.mark.parametrize("kind, after_steps", [("evaluation", [4, 10, 16]), ("checkpoint", [4, 10])])
def test_an_interlude_is_no_fault_of_a_host(product, kind, after_steps):
    """Rank 0 writes the checkpoints alone, and the others wait for it in their next all-reduce."""
    report = Capture(product, PYTORCH / f"ddp-{kind}").report()
    assert [(each["kind"], each["after_step"]) for each in report["interludes"]] == [(kind, s) for s in after_steps]
    assert not [finding for finding in report["findings"] if finding["kind"] == "slow_host"]
    assert max(step["duration_ns"] for step in report["steps"]["list"]) < 1.25 * report["steps"]["median_ns"]


def test_a_send_that_waits_for_room_in_the_buffers_is_no_transfer(product):
    """Rank 3 pauses in every sixth step, and rank 1's sends to it stand still until its first receive."""
    query = "SELECT max(transfer_ns), max(wait_ns) FROM phases WHERE rank = 1 AND step = 11 AND phase = 'forward-send'"
    [(transfer_ns, wait_ns)] = rows(product, PYTORCH / "pp2-fsdp2-pauses", query)
    assert transfer_ns < 15e6 and wait_ns > 200e6


def test_a_slow_loader_is_named_with_the_line_that_waits_for_it(product):
    finding = Capture(product, PYTORCH / "ddp-slow-loader").report()["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("slow_host", [2], "data_loading")
    assert "next_batch (" in finding["summary"]


def test_a_host_whose_delay_costs_next_to_nothing_gets_only_a_warning(product):
    """No fault was planted. On a crowded host, rank 3's GPU idles some 6 ms a step longer than its peers'."""
    report = Capture(product, PYTORCH / "3d-late-host").report("--check")
    assert report["findings"] == []
    assert_warns(report, "a little late on rank 3.")


def test_a_hung_loader_is_named_with_its_workers_line(product):
    (finding,) = product.json("hang", PYTORCH / "ddp-hung-loader")["findings"]
    assert (finding["cause"], finding["ranks"]) == ("never_entered", [2])
    text = product.cli("hang", PYTORCH / "ddp-hung-loader").stdout
    assert "Code: RandomTokens.__getitem__ (" in text and "Next: That rank waits for its data loader." in text


def test_a_process_that_joins_the_gpu_half_way_is_named(product):
    (finding,) = Capture(product, PYTORCH / "shared-gpu").report()["findings"]
    assert (finding["kind"], finding["cause"]) == ("slow_gpu", "shared_gpu")


@pytest.mark.parametrize(
    "name, mesh, steps, culprit", [("nccl-2.22", MESH_3D, 8, 5), ("nsys/slow-gpu.sqlite.gz", {"dp": 2, "tp": 2}, 12, 1)]
)
def test_other_sources_of_operations_give_the_mesh_and_the_slow_gpu(product, name, mesh, steps, culprit):
    """The export is cut down to the ranks' kernels, copies, launches and ranges."""
    report = Capture(product, PYTORCH.parent / name).report()
    assert (axes(report), report["steps"]["count"]) == (mesh, steps)
    assert_verdict(report, ("slow_gpu", [culprit], None))
