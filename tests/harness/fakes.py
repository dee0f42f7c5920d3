"""Jobs on the fake CUDA libraries of tests/fakes. Their commands are listed in tests/fakes/job.cc."""

from harness.product import BUILD, Capture

FAKES = BUILD / "tests/fakes"
FAKE_JOB = FAKES / "fake_job"
FAKE_ENV = {"LD_LIBRARY_PATH": FAKES}
FAKE_DISK = {"LD_PRELOAD": FAKES / "libdisk.so.1"}


def start_job(product, ranks=1, name="job", env=None):
    """Starts a job's processes, which wait for commands, and returns them once the daemon knows them."""
    common = {**FAKE_ENV, "NDTRACE_JOB": name, "WORLD_SIZE": ranks, **(env or {})}
    processes = [product.inject([FAKE_JOB], {"RANK": rank, **common}) for rank in range(ranks)]
    product.wait_for_ranks(processes[0], ranks, "--job", name)
    return processes


def record(product, *script, flags=(), env=None, exit_code=0):
    """Records one process from start to end, and returns the capture."""
    return product.run([FAKE_JOB, *script], *flags, env={**FAKE_ENV, **(env or {})}, exit_code=exit_code)[0]


def spooled_kernels(product):
    """How many kernels of each rank have reached the daemon's disk."""
    report = product.poll("report", product.spooled().path) or {"ranks": []}
    return [rank["kernels"] for rank in report["ranks"]]


def simulate(product, **options):
    """A capture of a simulated job. The options are flags of ndtrace-sim."""
    capture = Capture(product, product.new_path("capture"))
    flags = (f"--{name}={value}" for name, value in options.items())
    product.spawn([BUILD / "tests/bin/ndtrace-sim", *flags, capture.path]).succeed(timeout_s=600)
    return capture
