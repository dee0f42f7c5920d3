from harness.product import AGENT


def test_doctor_passes_on_a_working_host(product):
    product.daemon()
    checks = product.json("doctor", env={"CUDA_INJECTION64_PATH": AGENT})["checks"]
    states = {check["name"]: check["state"] for check in checks}
    assert {states[name] for name in ("driver", "cupti", "nccl", "agent", "profilers", "sockets")} == {"ok"}, checks
    assert product.json("jobs")["jobs"] == []
