"""`doctor` on a healthy host, and with each fault that it knows."""

import json
import shutil
import socket
import time

import pytest
from harness.fakes import FAKE_ENV, FAKES
from harness.product import AGENT, CLI

HEALTHY = {**FAKE_ENV, "CUDA_INJECTION64_PATH": AGENT, "PATH": "/usr/bin:/bin"}


def doctor(product, *flags, **env):
    """Gives every check, and those that are in trouble."""
    process = product.cli("doctor", "--json", *flags, env={**HEALTHY, **env})
    answer = json.loads(process.stdout)
    troubles = [check for check in answer["checks"] if check["state"] in ("warning", "failed")]
    assert all(check["fix"] for check in troubles)
    assert process.exit_code == (not answer["ok"]) == any(check["state"] == "failed" for check in troubles)
    return answer["checks"], troubles


def assert_only(troubles, name, state, words):
    assert [(check["name"], check["state"]) for check in troubles] == [(name, state)], troubles
    assert words in troubles[0]["detail"] + troubles[0]["fix"], troubles


def test_a_healthy_host_passes_and_gains_no_job(product):
    product.daemon()
    checks, troubles = doctor(product, NDTRACE_START=1)
    assert troubles == []
    details = {check["name"]: check["detail"] for check in checks}
    assert list(details) == ["driver", "cupti", "nccl", "agent", "profilers", "sockets", "peers", "clocks"]
    assert details["driver"] == "CUDA 13.0, 1 GPU: Simulated GPU"
    assert details["nccl"].startswith(f"2.28.9, {FAKES}") and details["cupti"].startswith(str(FAKES))
    assert "started by the driver" in details["agent"]
    assert product.json("jobs")["jobs"] == []
    assert "0 failures, 0 warnings" in product.cli("doctor", env=HEALTHY).succeed().stdout


FAULTS = [
    ({"FAKE_CUDA_DEVICES": 0}, "driver", "failed", "CUDA_VISIBLE_DEVICES"),
    ({"NDTRACE_CUPTI": "/no/libcupti.so"}, "cupti", "failed", "/no/libcupti.so"),
    ({"FAKE_CUPTI_VERSION": 17}, "cupti", "failed", "too old"),
    ({"FAKE_CUPTI_FAIL": "cuptiActivityEnable"}, "cupti", "failed", "kernel tracing failed"),
    ({"FAKE_NCCL_VERSION": 21701}, "nccl", "warning", "2.17.1"),
    ({"FAKE_NCCL_VERSION": 22105, "NDTRACE_NCCL_SOURCE": "plugin"}, "nccl", "warning", "NDTRACE_NCCL_SOURCE"),
    ({"FAKE_NCCL_VERSION": 2708}, "nccl", "warning", "2.7.8"),
    ({"CUDA_INJECTION64_PATH": None}, "agent", "warning", f"export CUDA_INJECTION64_PATH={AGENT}"),
    ({"CUDA_INJECTION64_PATH": "/no/\x1b[2J.so"}, "agent", "failed", "/no/\\x1b[2J.so"),
    ({"CUDA_INJECTION64_PATH": FAKES / "libdrift.so"}, "agent", "failed", "another tool"),
    ({"NDTRACE_DISABLE": 1}, "agent", "failed", "unset NDTRACE_DISABLE"),
    ({"FAKE_CUPTI_FAIL": "cuptiSubscribe"}, "profilers", "warning", "holds CUPTI's callbacks"),
    ({"NCCL_PROFILER_PLUGIN": "none"}, "profilers", "warning", "no operations"),
    ({"NVTX_INJECTION64_PATH": "/other.so"}, "profilers", "warning", "/other.so"),
    ({"KINETO_USE_DAEMON": 1}, "profilers", "warning", "dynolog"),
    ({"NDTRACE_RUNTIME_DIR": "/no/folder"}, "sockets", "warning", "only `ndtrace-cli run`"),
]


def test_each_fault_is_named_alone(product):
    product.daemon()
    for env, *expected in FAULTS:
        assert_only(doctor(product, **env)[1], *expected)
    conf = product.new_path("nccl.conf")
    conf.write_text("NCCL_PROFILER_PLUGIN=none\n")
    assert_only(doctor(product, NCCL_CONF_FILE=conf)[1], "profilers", "warning", "nccl.conf")
    (product.folder / "agent.so").symlink_to(AGENT)
    assert_only(doctor(product, CUDA_INJECTION64_PATH="./agent.so")[1], "agent", "warning", "no absolute path")


def test_the_source_of_operations_is_named(product):
    for version, source in ((22105, "wrapped calls"), (22809, "profiler plugin")):
        (nccl,) = (check for check in doctor(product, FAKE_NCCL_VERSION=version)[0] if check["name"] == "nccl")
        assert nccl["state"] == "ok" and nccl["detail"].endswith(source)


def test_a_pytorch_with_nccl_inside_is_named(product):
    product.daemon()
    library = product.folder / "torch/lib/libtorch_cuda.so"
    library.parent.mkdir(parents=True)
    library.write_bytes(b"libcudart.so.12\0%s:%d NCCL INFO \0")
    assert_only(doctor(product, PYTHONPATH=product.folder)[1], "nccl", "warning", "linked statically")
    library.write_bytes(b"libnccl.so.2\0%s:%d NCCL INFO \0")
    assert doctor(product, PYTHONPATH=product.folder)[1] == []


def test_the_libraries_of_the_python_environment_come_first(product):
    for package, library in (("nccl", "libnccl.so.2"), ("cu13", "libcupti.so.13")):
        (product.folder / "nvidia" / package / "lib").mkdir(parents=True)
        shutil.copy(FAKES / library, product.folder / "nvidia" / package / "lib")
    details = {check["name"]: check["detail"] for check in doctor(product, PYTHONPATH=product.folder)[0]}
    assert f"{product.folder}/nvidia/nccl/lib" in details["nccl"]
    assert f"{product.folder}/nvidia/cu13/lib" in details["cupti"]


def test_a_library_that_crashes_costs_one_check(product):
    product.daemon()
    (product.folder / "libnccl.so.2").write_bytes((FAKES / "libnccl.so.2").read_bytes()[:8192])
    assert_only(doctor(product, LD_LIBRARY_PATH=f"{product.folder}:{FAKES}")[1], "nccl", "failed", "crashed")


def test_a_container_and_a_dead_daemon_are_told_apart(product):
    daemon = product.daemon()
    (product.folder / "agent").symlink_to(product.scratch / "run/agent")
    assert doctor(product, NDTRACE_RUNTIME_DIR=product.folder)[1] == []
    daemon.kill()
    assert_only(doctor(product)[1], "sockets", "failed", "systemctl restart")


def test_it_runs_without_a_driver(product):
    process = product.spawn([CLI, "doctor"])
    process.wait()
    assert shutil.which("nvidia-smi") or (process.exit_code == 1 and "Install NVIDIA's driver" in process.stdout)
    assert "clock source" in process.stdout


@pytest.mark.parametrize("fault", ["none", "down", "no_udp", "wall_clock"])
def test_peers_and_clocks(cluster, fault):
    first, second = cluster.make(2)
    first.launch()
    with socket.socket(type=socket.SOCK_DGRAM) as squatter:
        if fault == "no_udp":
            squatter.bind((second.ip, cluster.port))
        # A thousandth of 300,000 s.
        ahead = f"1000 {time.monotonic_ns()} {time.time_ns() - 300_000 * 10**9}"
        if fault != "down":
            second.launch(
                env={"LD_PRELOAD": FAKES / "libdrift.so", "FAKE_DRIFT": ahead} if fault == "wall_clock" else {}
            )
    checks, troubles = doctor(first)
    if fault == "none":
        assert troubles == []
        assert "all 2 hosts answer" in str(checks) and "probes from 1 other host are answered" in str(checks)
        assert_only(doctor(first, "--hosts", "127.0.0.1:1024")[1], "peers", "failed", "do not allow it")
    elif fault == "down":
        assert_only(troubles, "peers", "failed", f"{second.address}: nothing listens")
    elif fault == "no_udp":
        assert_only(troubles, "clocks", "warning", "probes from node1 go unanswered")
        assert_only(doctor(second)[1], "clocks", "warning", "this daemon answers no probes")
    else:
        assert_only(troubles, "clocks", "warning", "wall clock of node1 differs from this one by up to 300")
