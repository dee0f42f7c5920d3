"""Other profilers' files give what ndtrace's own recording does."""

import sys

import pytest
from harness.gpu import JOBS, NSYS, as_flags, torchrun
from harness.product import CLI, Capture


def imported(product, path):
    summary = product.json("import", path, "-o", product.new_path("capture"))
    print("\n", *summary["notes"], sep="\n")
    return Capture(product, summary["capture"])


@pytest.mark.alone
def test_three_profilers_give_the_same_mesh_steps_and_culprit(product):
    assert NSYS, "nsys is not installed"
    flags = as_flags(dict(dp=2, tp=2, microbatches=2, steps=12, fault="slow-gpu", fault_rank=1, fault_ms=20))
    own = Capture(product, product.new_path("capture"))
    product.spawn([CLI, "run", "-o", own.path, "--", *torchrun(4, "train.py", *flags)]).succeed()

    traces = product.new_path("traces")
    traces.mkdir()
    product.spawn(torchrun(4, "profiled.py", *flags), {"TRACE_FOLDER": traces}).succeed()

    report, export = product.new_path("job", ".nsys-rep"), product.new_path("job", ".sqlite")
    profile = [NSYS, "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "-o", report]
    product.spawn([*profile, *torchrun(4, "train.py", *flags)]).succeed()
    product.spawn([NSYS, "export", "--type=sqlite", "--include-blobs=true", f"--output={export}", report]).succeed()

    found = {}
    for name, capture in dict(ndtrace=own, kineto=imported(product, traces), nsys=imported(product, export)).items():
        result = capture.report()
        blamed = [(finding["kind"], finding["ranks"]) for finding in result["findings"] if finding["ranks"]]
        found[name] = (result["mesh"]["axes"], result["steps"]["count"], blamed[:1])
    assert found == dict.fromkeys(found, ({"pp": 1, "dp": 2, "tp": 2}, 12, [("slow_gpu", [1])]))


def test_a_jax_profile_has_the_kernels_that_ndtrace_records(product):
    command, env = [sys.executable, JOBS / "neighbours.py", "jax"], {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    product.daemon()
    recorded = product.inject(command, env)
    product.wait_for_ranks(recorded, 1)
    recorded.do("multiply 1")
    product.start(1)
    recorded.do("multiply 50")
    (own,) = product.stop().report()["ranks"]
    recorded.succeed()

    folder = product.new_path("profile")
    profiled = product.spawn(command, env)
    profiled.do("multiply 1", f"profile {folder} 50")
    profiled.succeed()
    report = imported(product, folder).report()
    (rank,) = report["ranks"]
    assert report["steps"]["count"] == 50
    # Each process tunes its matrix product anew, and may choose another kernel for it.
    counts = [sorted(kernel["count"] for kernel in each["top_kernels"]) for each in (own, rank)]
    print([[kernel["name"][:40] for kernel in each["top_kernels"]] for each in (own, rank)])
    assert rank["kernels"] == own["kernels"] >= 50 and counts[0] == counts[1]
