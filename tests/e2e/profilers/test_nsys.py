"""`import` on exports of Nsight Systems that are written here."""

import os
import shlex
from pathlib import Path

import pytest
from harness.nsys import export, global_id
from harness.product import Capture, assert_complete
from harness.profiled_job import assert_finds_straggler, from_kineto, simulated_job

SAMPLES = os.environ.get("NDTRACE_SAMPLE_TRACES")
JOB = simulated_job(slow_rank=2)
WORLD = (0, 1, 2, 3)


def imported(product, *inputs):
    summary = product.json("import", *inputs, "-o", product.new_path("capture"))
    return "\n".join(summary["notes"]), Capture(product, summary["capture"]).report()


def refusal(product, path):
    process = product.cli("import", path, "-o", product.new_path("capture"))
    assert process.exit_code == 1 and str(path) in process.stderr
    return process.stderr


def one_file(path, ranks=JOB, statements="", **options):
    with export(path, **options) as file:
        for rank in ranks:
            file.add_rank(rank, 100 + rank.rank)
        file.database.executescript(statements)
    return path


@pytest.mark.parametrize("payloads", ["blobs", "json"])
def test_a_file_for_each_rank_is_numbered_by_the_launchers_variables(product, tmp_path, payloads):
    folder = product.new_path("profiles")
    folder.mkdir()
    for rank, name in zip(JOB, "dcba"):
        variables = {"RANK": rank.rank, "WORLD_SIZE": 4, "SLURM_PROCID": 0}
        one_file(
            folder / f"{name} 100%?.sqlite",
            [rank],
            host=f"node{rank.rank // 2}",
            variables=variables,
            payloads=payloads,
        )
        (folder / f"{name}.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    notes, report = imported(product, folder)
    assert_complete(report, 4)
    assert_finds_straggler(report, 2)
    assert "4 communicator(s) were made before the trace began" in notes
    assert [rank["host"] for rank in report["ranks"]] == ["node0", "node0", "node1", "node1"]
    assert [rank["phases"]["backward-compute"]["count"] for rank in report["ranks"]] == [6] * 4
    assert len(list(folder.iterdir())) == 8


@pytest.mark.parametrize("one_process", [False, True])
def test_ranks_in_one_file_are_numbered_by_their_communicators(product, tmp_path, one_process):
    with export(tmp_path / "rank0.sqlite", variables={"SLURM_PROCID": 0}) as file:
        for rank in JOB:
            pid, device = (100, 3 - rank.rank) if one_process else (110 - rank.rank, 0)
            file.add_rank(rank._replace(steps=[]) if one_process else rank, pid, device)
            for group in {WORLD, *(call.group for kernel in rank.kernels for call in kernel.calls)}:
                file.make_communicator(rank.rank, group, pid, device)
        file.add_rank(JOB[0]._replace(kernels=JOB[0].kernels[:2]), pid=50)
    notes, report = imported(product, tmp_path / "rank0.sqlite")
    assert notes == "2 kernel(s) were left out, since their process never communicates on their GPU"
    assert_finds_straggler(report, 2, steps=report["steps"]["count"] if one_process else 6)
    assert report["steps"]["count"] >= 5


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"payloads": "none"}, "--include-blobs=true"),
        ({"payloads": "old"}, "2.26"),
        ({"nvtx": False}, "--trace=cuda,nvtx"),
    ],
)
def test_without_communicators_one_group_is_still_found(product, tmp_path, options, advice):
    notes, report = imported(product, one_file(tmp_path / "a.sqlite", simulated_job(4, 1, slow_rank=1), **options))
    assert advice in notes and "assumed to be on one group" in notes
    assert (report["steps"]["count"], report["findings"][0]["ranks"]) == (6, [1])


def test_copies_operators_and_wild_times(product, tmp_path):
    with export(tmp_path / "a.sqlite") as file:
        file.add_rank(simulated_job(1, 1)[0]._replace(steps=[]), 100)
        for number, times in enumerate(simulated_job(1, 1)[0].steps):
            file.range(f"ProfilerStep#{number}, op_id = {number}", *times, global_id(100, 100))
            file.range("aten::mm, seq = 1, op_id = 9", *times, global_id(100, 100))
        file.range("never ended", 5, None, global_id(100, 100))
        file.insert("CUPTI_ACTIVITY_KIND_MEMCPY", 900_000, 900_500, 0, 9, 9000, global_id(100), 64, 1)
        file.database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = 0, end = 0 WHERE rowid = 12")
        file.database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = end + 900000000000 WHERE rowid = 22")
    notes, report = imported(product, tmp_path / "a.sqlite")
    assert "2 kernel(s), copies or memsets with no usable time" in notes and "1 NVTX range(s) with no end" in notes
    (rank,) = report["ranks"]
    assert (rank["kernels"], rank["copies"], report["steps"]["count"]) == (6 * 9 - 2, 1, 6)
    assert rank["records"]["range"]["stored"] == 2 * 6


def test_graphs_without_their_kernels_rule_out_an_all_clear(product, tmp_path):
    graph = f"INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES (5, 9, 0, 7, 9000, {global_id(101)})"
    _, whole = imported(product, one_file(tmp_path / "a.sqlite", simulated_job()))
    notes, lacking = imported(product, one_file(tmp_path / "b.sqlite", simulated_job(), graph))
    assert "--cuda-graph-trace=node" in notes
    assert whole["findings"] == lacking["findings"] == []
    assert "nconclusive" in lacking["verdict"][0] and "nconclusive" not in whole["verdict"][0]


def test_a_report_gets_the_command_that_exports_it(product, tmp_path):
    report = tmp_path / "my run;.nsys-rep"
    report.write_bytes(b"NVIDIA Tegra Profiler Report 37166530.")
    flags = ["--type=sqlite", "--include-blobs=true", "--force-overwrite=true", f"--output={tmp_path}/my run;.sqlite"]
    assert shlex.split(refusal(product, report).split("`")[1]) == ["nsys", "export", *flags, str(report)]


def test_a_file_that_is_cut_off_is_refused(product, tmp_path):
    whole = one_file(tmp_path / "a.sqlite").read_bytes()
    for size in (0, 9, 16, 99, 100, 4096, len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut.sqlite").write_bytes(whole[:size])
        assert "is cut off" in refusal(product, tmp_path / "cut.sqlite")


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n"
HOSTILE = {
    "view": (
        f"DROP TABLE ThreadNames; CREATE VIEW ThreadNames AS {ENDLESS}) SELECT i nameId, i globalTid FROM n",
        "not a plain table",
    ),
    "computed": ("ALTER TABLE NVTX_EVENTS ADD COLUMN more AS (zeroblob(1000000000))", "computed column"),
    "huge_blob": ("UPDATE NVTX_EVENTS SET binaryData = zeroblob(5000000) WHERE rowid = 9", "too large"),
    "large_default": (
        f"ALTER TABLE NVTX_EVENTS DROP COLUMN text; ALTER TABLE NVTX_EVENTS ADD COLUMN text DEFAULT '{'a' * 60_000}'",
        "far more work",
    ),
    "no_index": (
        f"""DROP TABLE StringIds; CREATE TABLE StringIds AS {ENDLESS} LIMIT 20000) SELECT -i id, 'a' value FROM n;
        UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET demangledName = rowid""",
        "far more work",
    ),
    "no_column": ("ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN streamId", "no column streamId"),
    "gpu_number": ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET deviceId = -1", "on GPU -1"),
    "no_kernels": ("DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL", "has no kernels"),
    "other_database": ("DROP TABLE StringIds", "no export of Nsight Systems"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_database_is_refused(product, tmp_path, case):
    statements, message = HOSTILE[case]
    assert message in refusal(product, one_file(tmp_path / "a.sqlite", statements=statements))


def test_triggers_and_views_that_are_not_needed_never_run(product, tmp_path):
    endless = f"{ENDLESS}) SELECT count(*) FROM n"
    statements = f"CREATE VIEW v AS {endless}; CREATE TRIGGER t AFTER INSERT ON StringIds BEGIN {endless}; END"
    assert_finds_straggler(imported(product, one_file(tmp_path / "a.sqlite", statements=statements))[1], 2)


@pytest.mark.skipif(not SAMPLES, reason="NDTRACE_SAMPLE_TRACES does not name a folder of real traces")
def test_a_real_pipeline_keeps_its_mesh_steps_and_straggler(product, tmp_path):
    ranks = [from_kineto(path) for path in sorted(Path(SAMPLES, "mesh-slow-gpu").glob("*.gz"))]
    _, report = imported(product, one_file(tmp_path / "a.sqlite", ranks))
    assert report["mesh"]["axes"] == {"pp": 2, "dp": 2, "tp": 2}
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (6, 4)
    assert (report["findings"][0]["kind"], report["findings"][0]["ranks"]) == ("slow_gpu", [5])
    assert [(rank["kernels"], rank["unattributed_kernels"]) for rank in report["ranks"]] == 4 * [(1196, 0)] + 4 * [
        (1418, 0)
    ]
