"""Spark and DuckDB's own package read an export of several simulated jobs that share a slow host."""

import json

from harness.fakes import simulate
from harness.machine import TOOLS
from harness.product import ROOT

SPARK = TOOLS / "spark"
HOSTS = [f"gpu{number:02}" for number in range(6)]
SLOW = "gpu03"
# Each job's hosts, with four ranks on each.
JOBS = {
    "0042": HOSTS[:4],
    "42": HOSTS[2:],
    "llama/7b": [HOSTS[3], *HOSTS[:2], HOSTS[5]],
    "healthy": HOSTS[:3] + HOSTS[4:5],
}

TOTALS = """SELECT job_name, ranks.rank, ranks.kernels, ranks.compute_ns, count(*)
    FROM ranks JOIN kernels USING (job, capture, host, rank) WHERE kind IN ('compute', 'communication')
    GROUP BY job_name, ranks.rank, ranks.kernels, ranks.compute_ns"""
BY_SPARK = """import json, sys
from pyspark.sql import SparkSession
spark = SparkSession.builder.config("spark.sql.sources.partitionColumnTypeInference.enabled", "false").getOrCreate()
for table in "ranks", "kernels":
    spark.read.parquet(f"tables/{table}").createOrReplaceTempView(table)
print(json.dumps(spark.sql(sys.argv[1]).collect()))"""
BY_DUCKDB = """import duckdb, json, sys
for table in "ranks", "kernels", "steps":
    duckdb.sql(f"CREATE VIEW {table} AS FROM read_parquet('tables/{table}/*/*/*.parquet', hive_types_autocast = false)")
print(json.dumps(duckdb.sql(sys.argv[1]).fetchall()))"""
SLOWEST_HOST = """SELECT host FROM (
    SELECT host, s.compute_ns / median(s.compute_ns) OVER (PARTITION BY capture, pp) AS ratio
    FROM steps s JOIN ranks USING (job, capture, host, rank)) GROUP BY host HAVING quantile_cont(ratio, 0.9) > 1.1"""


def test_both_agree_with_the_reports_and_find_the_slow_host(boot):
    machine = boot()
    expected, culprits = [], set()
    for seed, (name, hosts) in enumerate(JOBS.items(), start=1):
        options = {"pp": 2, "dp": 4, "tp": 2, "ranks_per_host": 4, "segments": True, "seed": seed}
        if SLOW in hosts:
            options.update(fault="slow_gpu", fault_rank=4 * hosts.index(SLOW) + 1, fault_size=0.3)
            culprits.add(options["fault_rank"])
        capture = simulate(machine, job=name, hosts=",".join(hosts), **options)
        expected += [[name, r["rank"], r["kernels"], r["compute_ns"], r["kernels"]] for r in capture.report()["ranks"]]
        for host in hosts:
            machine.json("export", capture.path, "--format=parquet", "--host", host, "-o", "tables")

    (home,) = SPARK.glob("lib/python3.??/site-packages/pyspark")
    machine.env.update(JAVA_HOME=SPARK / "lib/jvm", SPARK_HOME=home, PYSPARK_PYTHON=SPARK / "bin/python")
    machine.env.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="127.0.0.1", SPARK_LOCAL_DIRS=machine.scratch)
    master_url, service = "spark://127.0.0.1:7077", [home / "bin/spark-class"]
    master = machine.spawn([*service, "org.apache.spark.deploy.master.Master", "--host", "127.0.0.1"])
    master.wait_for(lambda: "ALIVE" in master.stderr, "the master")
    for number in range(2):
        own = ["--cores", 1, "--memory", "1g", "--work-dir", machine.scratch / f"worker{number}"]
        machine.spawn([*service, "org.apache.spark.deploy.worker.Worker", *own, master_url])
    master.wait_for(lambda: master.stderr.count("Registering worker") == 2, "both workers")
    submit = [home / "bin/spark-submit", "--master", master_url, "--conf", "spark.sql.shuffle.partitions=4"]

    def ask_duckdb(query):
        return json.loads(machine.spawn([SPARK / "bin/python", "-c", BY_DUCKDB, query]).succeed().stdout)

    (machine.folder / "query.py").write_text(BY_SPARK)
    answer = machine.spawn([*submit, "query.py", TOTALS]).succeed(timeout_s=300).stdout
    (totals,) = (line for line in answer.splitlines() if line.startswith("[["))
    assert sorted(json.loads(totals)) == sorted(ask_duckdb(TOTALS)) == sorted(expected)
    assert ask_duckdb(SLOWEST_HOST) == [[SLOW]]

    folders = [machine.folder / "tables", machine.folder / "found"]
    machine.spawn([*submit, ROOT / "deploy/spark/outliers.py", *folders]).succeed(timeout_s=300)
    assert ask_duckdb("SELECT host, jobs, slow_jobs FROM 'found/slow_hosts/*.parquet'") == [[SLOW, 3, 3]]
    outliers = ask_duckdb("SELECT DISTINCT host, rank FROM 'found/kernel_outliers/*.parquet' ORDER BY rank")
    assert outliers == [[SLOW, rank] for rank in sorted(culprits)]
    assert all(list((machine.scratch / f"worker{number}").glob("app-*")) for number in range(2))
