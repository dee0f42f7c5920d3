"""Finds, in a Parquet export of any number of jobs, the kernels and the hosts that are slower than their peers.

Usage: spark-submit outliers.py EXPORT OUTPUT [--threshold 1.1]

OUTPUT, which must not exist, gets the Parquet tables kernel_outliers and slow_hosts. docs/tables.md describes them.
"""

import argparse

from pyspark.sql import SparkSession

# A median of two cannot tell which is the odd one.
LEAST_PEERS = 3
LEAST_LAUNCHES = 5

# A communication kernel lasts as long as it waits for others, so only compute is compared.
KERNEL_OUTLIERS = """
WITH own AS (
  SELECT job, capture, host, rank, name, blocks, count(*) AS launches, percentile_approx(duration_ns, 0.5) AS median_ns
  FROM kernels
  WHERE kind = 'compute' AND duration_ns > 0 AND NOT coalesce(warm_up, false)
  GROUP BY job, capture, host, rank, name, blocks
  HAVING count(*) >= {least_launches}
), compared AS (
  SELECT own.*, percentile(median_ns, 0.5) OVER alike AS peers_median_ns, count(*) OVER alike AS ranks
  FROM own JOIN ranks USING (job, capture, host, rank)
  WINDOW alike AS (PARTITION BY job, capture, pp, name, blocks)
)
SELECT *, median_ns / peers_median_ns AS ratio, (median_ns - peers_median_ns) * launches AS excess_ns
FROM compared
WHERE ranks >= {least_peers} AND median_ns >= {threshold} * peers_median_ns
ORDER BY excess_ns DESC
"""

# One slow GPU holds up a whole job, so a host is as slow as its slowest rank.
SLOW_HOSTS = """
WITH own AS (
  SELECT job, capture, host, rank, percentile(compute_ns, 0.5) AS compute_ns,
         percentile_approx(compute_kernels, 0.5) AS kernels
  FROM steps
  WHERE NOT warm_up AND compute_ns > 0
  GROUP BY job, capture, host, rank
), compared AS (
  SELECT job, host_name, gpu_uuid, own.compute_ns / percentile(own.compute_ns, 0.5) OVER alike AS ratio,
         count(*) OVER alike AS ranks
  FROM own JOIN ranks USING (job, capture, host, rank)
  WINDOW alike AS (PARTITION BY job, capture, pp, own.kernels)
), by_job AS (
  SELECT host_name, job, max(ratio) AS ratio, max_by(gpu_uuid, ratio) AS gpu_uuid
  FROM compared
  WHERE ranks >= {least_peers}
  GROUP BY host_name, job
)
SELECT host_name AS host, count(*) AS jobs, count_if(ratio >= {threshold}) AS slow_jobs,
       percentile(ratio, 0.5) AS median_ratio, max(ratio) AS worst_ratio, max_by(gpu_uuid, ratio) AS worst_gpu
FROM by_job
GROUP BY host_name
HAVING slow_jobs > 0
ORDER BY slow_jobs DESC, median_ratio DESC
"""


def ratio_above_one(text: str) -> float:
    if not 1 < float(text) < 1000:
        raise argparse.ArgumentTypeError("give a ratio above 1, such as 1.1")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="a folder of `ndtrace-cli export --format parquet` that every worker can read")
    parser.add_argument("output")
    parser.add_argument("--threshold", type=ratio_above_one, default=1.1, help="times the peers' median (default 1.1)")
    args = parser.parse_args()
    spark = (
        SparkSession.builder.appName("ndtrace outliers")
        # Or the jobs 0042 and 42 would become one number.
        .config("spark.sql.sources.partitionColumnTypeInference.enabled", "false").getOrCreate()
    )
    for table in ("ranks", "steps", "kernels"):
        spark.read.parquet(f"{args.export}/{table}").createOrReplaceTempView(table)
    ranks = spark.table("ranks")
    print(f"{ranks.count()} ranks; without kernels: {ranks.where('NOT has_kernels').count()}")
    for name, query in ("kernel_outliers", KERNEL_OUTLIERS), ("slow_hosts", SLOW_HOSTS):
        found = spark.sql(
            query.format(threshold=args.threshold, least_peers=LEAST_PEERS, least_launches=LEAST_LAUNCHES)
        )
        found.write.parquet(f"{args.output}/{name}")
        print(f"{name}: {spark.read.parquet(f'{args.output}/{name}').count()} rows in {args.output}/{name}")


if __name__ == "__main__":
    main()
