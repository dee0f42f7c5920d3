"""`sql` and the Parquet export. tests/deploy/test_spark.py reads the export with Spark and DuckDB's own package."""

import json
import re
import shutil

import pytest
from harness.cluster import launch_kernels
from harness.fakes import record, simulate
from harness.product import BUILD, CLI, ROOT, Capture

pytestmark = pytest.mark.skipif(not (BUILD / "bin/ndtrace-sql").exists(), reason="the build has no DuckDB")

TABLES = ("ranks", "steps", "phases", "operations", "kernels")
ALL_TABLES = (*TABLES, "ranges", "stacks", "counters")  # These may be empty.
JOB = {"pp": 2, "dp": 2, "tp": 2, "ranks_per_host": 4, "segments": True, "clock_offset_ns": 50_000_000}


def rows(product, path, query):
    return [tuple(row.values()) for row in product.json("sql", path, query)["rows"]]


def export(product, capture, folder, *flags):
    return product.json("export", capture.path, "--format=parquet", "-o", folder, *flags)


@pytest.mark.parametrize("source", ["simulated", "real"])
def test_the_tables_agree_with_the_report_and_with_their_export(product, source):
    capture = simulate(product, **JOB) if source == "simulated" else Capture(product, ROOT / "deploy/example/capture")
    report, folder = capture.report(), product.new_path("tables")
    export(product, capture, folder)
    keys = ("rank", "kernels", "span_ns", "idle_ns", "compute_ns")
    for path in capture.path, folder:
        assert rows(product, path, f"SELECT {', '.join(keys)}, pp, tp FROM ranks ORDER BY rank") == [
            (*(rank[key] for key in keys), rank["coords"]["pp"], rank["coords"]["tp"]) for rank in report["ranks"]
        ]
        counted = "SELECT count(*) FROM kernels WHERE kind IN ('compute', 'communication') GROUP BY rank ORDER BY rank"
        assert rows(product, path, counted) == [(rank["kernels"],) for rank in report["ranks"]]
        assert rows(product, path, "SELECT count(DISTINCT step) FROM steps") == [(report["steps"]["count"],)]
    for table in TABLES:
        checksum = f"SELECT count(*), bit_xor(hash(t))::VARCHAR FROM {table} t"
        assert rows(product, folder, checksum) == rows(product, capture.path, checksum) != [(0, None)]


def test_times_are_job_time(product):
    query = """SELECT count(*), max(late) FROM (SELECT max(start_ns) - min(end_ns) AS late FROM operations
               WHERE operation = 'AllReduce' AND matched = 'whole' GROUP BY match_id)"""
    capture = simulate(product, **{**JOB, "ranks_per_host": 2})
    ((count, late_ns),) = rows(product, capture.path, query)
    assert count > 100 and late_ns <= 0
    assert product.json("sql", capture.path, query, "--raw-clocks")["rows"][0]["max(late)"] > 0


def test_each_node_exports_its_own_kernels(cluster):
    nodes = cluster.start(2)
    job = cluster.start_job(2)
    nodes[0].start(4)
    launch_kernels(job)
    capture = nodes[0].stop("--ranks=0")
    folder = nodes[0].new_path("tables")
    assert "lacks ranks 1-3" in " ".join(
        nodes[0].json("sql", capture.path, "FROM kernels LIMIT 0; FROM kernels")["notes"]
    )
    for node in [*nodes, nodes[1]]:
        export(node, capture, folder, "--local")
    counts = rows(nodes[0], folder, "SELECT host, rank, count(*) FROM kernels GROUP BY ALL ORDER BY rank")
    assert counts == [(f"node{rank // 2}", rank, 10 + rank) for rank in range(4)]
    assert len(list(capture.path.rglob("*.seg"))) == 1


def test_names_stay_text(product):
    name, kernel = "../a'b=%/\x1b[2J", b"k'\"\x1b[2J\xff"
    capture = record(product, f"kernel 0x{kernel.hex()} 5 7", env={"NDTRACE_JOB": name})
    folder = product.new_path("it's a [folder]*")
    export(product, capture, folder)
    assert len([path for path in folder.rglob("*.parquet") if len(path.relative_to(folder).parts) == 4]) == len(
        ALL_TABLES
    )
    for path in capture.path, folder:
        assert rows(product, path, "SELECT job_name, name FROM ranks, kernels") == [
            ("../a'b=%/\\x1b[2J", "k'\"\\x1b[2J\\xff")
        ]
    assert "\x1b" not in product.cli("sql", folder, "SELECT chr(27)").succeed().stdout


def test_values_keep_their_types_and_a_saved_query_is_read(product):
    capture = record(product, "eager 1")
    query = "SELECT 1 a, 9007199254740993 a, 1.50 b, NULL c, true d, [1, 2] e, sum(kernels) f FROM ranks;"
    process = product.spawn([CLI, "sql", capture.path, "-", "--json"])
    process.send("\ufeff-- A comment\r", query + "\r")
    assert json.loads(process.succeed().stdout)["rows"] == [
        {"a": 1, "a_1": 9007199254740993, "b": 1.5, "c": None, "d": True, "e": [1, 2], "f": 1}
    ]


def test_mistakes_are_named(product):
    capture = record(product, "eager 1")
    for query, words in ("SELECT duration FROM kernels", "duration_ns"), (" ", "the query is empty"):
        refusal = product.cli("sql", capture.path, query)
        assert refusal.exit_code == 1 and words in refusal.stderr
    assert product.cli("export", capture.path, "--format=parquet", "-o", "t", "--view=pp").exit_code == 2
    alone = shutil.copy(CLI, product.scratch)
    process = product.spawn([alone, "sql", capture.path, "FROM ranks"])
    assert process.wait() == 1 and "ndtrace-sql, which is missing" in process.stderr


def test_every_column_is_documented_and_the_examples_run(product):
    page, capture = (ROOT / "docs/tables.md").read_text(), ROOT / "deploy/example/capture"
    for table in TABLES:
        assert {row[0] for row in rows(product, capture, f"DESCRIBE {table}")} <= set(re.findall(r"`(\w+)`", page))
    examples = re.findall(r'ndtrace-cli sql capture "(.*?)"', page, re.DOTALL)
    assert examples and all(rows(product, capture, query) for query in examples)
