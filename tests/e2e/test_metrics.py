"""/metrics, and what deploy/prometheus makes of it."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import urllib.error

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, start_job
from harness.prometheus import SERVE_METRICS, SHIPPED, Prometheus, get, metric_values, metrics_address, program
from harness.product import DAEMON, ROOT

STEP = "kernel forward 50000 7; nccl 1 5 AllReduce:4096; nccl 1 5 AllReduce:8192"


def names_in(text):
    return set(re.findall(r"\bndtrace_[a-z_]+", text))


def test_promtool_passes_the_settings_and_a_test_of_every_alert(product):
    product.spawn([program("promtool"), "check", "config", SHIPPED / "prometheus.yml"]).succeed()
    product.spawn([program("promtool"), "test", "rules", SHIPPED / "alerts_test.yml"]).succeed()
    alerts = re.findall(r"- alert: (\w+)", (SHIPPED / "alerts.yml").read_text())
    assert set(re.findall(r"alertname: (\w+)\n +exp_alerts", (SHIPPED / "alerts_test.yml").read_text())) == set(alerts)


def test_prometheus_scrapes_all_that_the_dashboard_the_alerts_and_the_manual_name(cluster):
    # Only a host with a clock of its own is probed, and so has a clock bound.
    shifted = subprocess.run(["unshare", "--time", "--fork", "true"], capture_output=True).returncode == 0
    absent = set() if shifted else {"ndtrace_job_clock_bound_seconds"}
    first, second = cluster.make(2, clock_offsets_s=[None, 100 if shifted else None])
    first.launch()
    daemon = second.launch(SERVE_METRICS, "--auto-capture=10000%")
    job = cluster.start_job(2)
    prometheus = Prometheus(cluster.product, daemon)
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 4")
    steps = 0
    while not metric_values(daemon, "ndtrace_job_usual_step_seconds"):
        assert (steps := steps + 1) < 1000
        for process in job:
            process.send(STEP)
        for process in job:
            process.do()
    job[2].do(STEP, STEP)
    first.start(4)

    prometheus.wait_for(f'ndtrace_rank_operations_total{{rank="2"}} == {2 * steps + 4}')
    prometheus.wait_for(f'ndtrace_rank_operation_bytes_total{{rank="3"}} == {steps * 4 * (4096 + 8192)}')
    prometheus.wait_for('ndtrace_rank_lag_steps{rank="3"} == 2')
    prometheus.wait_for("ndtrace_job_step_seconds >= 0.05")
    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) >= len(panels) > 0
    for query in queries:
        ask = prometheus.query if names_in(query) & absent else prometheus.wait_for
        ask(query.replace("$job_name", "job").replace("$__rate_interval", "1m"))
    scraped = names_in(" ".join(prometheus.api("label/__name__/values"))) | absent
    scraped |= {"ndtrace_job_culprit", "ndtrace_hardware_events_total"}  # These need a fault.
    assert names_in((SHIPPED / "alerts.yml").read_text() + (SHIPPED / "dashboard.json").read_text()) <= scraped
    assert names_in((ROOT / "docs/monitoring.md").read_text()) == scraped

    check = cluster.product.spawn([program("promtool"), "check", "metrics"])
    check.send(get(metrics_address(daemon), "/metrics"))
    check.succeed()
    job[3].signal(signal.SIGSTOP)
    prometheus.wait_for('ALERTS{alertname="NdtraceProcessesSilent", job_name="job"}')


def test_hostile_job_names_stay_labels(product):
    daemon = product.daemon(SERVE_METRICS)
    prometheus = Prometheus(product, daemon)
    labels = {
        'a"} 1\nforged{b="': 'a"} 1\\x0aforged{b="',
        "ends in\\": "ends in\\",
        "\udcff\x1b[2J{{ .Value }}": "\\xff\\x1b[2J{{ .Value }}",
        "x" + "é" * 150: "x" + "é" * 99 + "\\xc3",
    }
    # The last is a second live attempt, and one series twice would spoil the whole scrape.
    for name, attempt in [*((name, 0) for name in labels), ("ends in\\", 1)]:
        product.inject([FAKE_JOB], {**FAKE_ENV, "NDTRACE_JOB": name, "RANK": 0, "TORCHELASTIC_RESTART_COUNT": attempt})
    prometheus.wait_for("ndtrace_jobs == 5 and ndtrace_omitted_jobs == 1")
    assert {found["job_name"] for found, _ in prometheus.query("ndtrace_job_processes")} == set(labels.values())
    assert prometheus.query("forged") == []


def test_idle_and_rude_clients_do_not_keep_a_scraper_out(product):
    daemon = product.daemon(SERVE_METRICS)
    start_job(product)
    address = metrics_address(daemon)
    clients = [socket.create_connection(address.split(":")) for _ in range(100)]
    clients[-1].sendall(b"GET /" + b"x" * 9000)
    assert metric_values(daemon, "ndtrace_jobs") == [1]
    for client in clients:
        client.close()
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(address, "/metrics/../state")


def test_a_request_is_bounded_and_cannot_multiply_the_response(product):
    address = metrics_address(product.daemon(SERVE_METRICS)).split(":")

    def ask(headers):
        with socket.create_connection(address) as client, contextlib.suppress(ConnectionError):
            client.sendall(b"GET /metrics HTTP/1.1\r\n" + headers + b"\r\n")
            return client.makefile("rb").read()
        return b""

    assert ask(b"Range: bytes=" + b"0-," * 2600 + b"0-\r\n").count(b"\nndtrace_jobs 0\n") == 1
    assert b"ndtrace_jobs" not in ask(b"Padding: x\r\n" * 1000)


def test_two_daemons_do_not_share_a_port(product):
    address = metrics_address(product.daemon(SERVE_METRICS))
    folders = [f"--{name}-dir={product.new_path(name)}" for name in ("runtime", "state")]
    second = product.spawn([DAEMON, f"--metrics-listen={address}", *folders])
    second.wait_for(lambda: "listening in" in second.stderr, "the daemon")
    assert "no metrics" in second.stderr and "Address already in use" in second.stderr


def test_a_taken_port_costs_only_the_metrics(product):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon = product.daemon(f"--metrics-listen=127.0.0.1:{taken.getsockname()[1]}")
    assert "no metrics" in daemon.stderr and "--metrics-listen" in daemon.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--metrics-listen=127.0.0.1:99999",
        "--auto-capture=25",
        "--auto-capture=nan%",
        "--auto-capture-steps=5",
        "--auto-capture=25% --auto-capture-interval=1s",
    ],
)
def test_a_wrong_option_is_named(product, flags):
    daemon = product.spawn([DAEMON, *flags.split()])
    assert daemon.wait() == 2 and flags.split()[-1].partition("=")[0] in daemon.stderr
