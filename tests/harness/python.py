"""Jobs of tests/fakes/python_job.py, on the real CPythons that tests/run.sh installs."""

import os
from pathlib import Path

from harness.fakes import FAKE_ENV, FAKES
from harness.product import ROOT

SCRIPT = ROOT / "tests/fakes/python_job.py"
VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]


def python(version="3.12"):
    """Debian's is "system": unlike the others, it is not position-independent."""
    deps = Path(os.environ.get("NDTRACE_DEPS", ROOT / ".deps"))
    return Path("/usr/bin/python3") if version == "system" else deps / "python" / version / "bin/python"


def start_python_job(product, version="3.12", ranks=1, env=None):
    common = {**FAKE_ENV, "FAKES": FAKES, "NDTRACE_JOB": "job", "WORLD_SIZE": ranks, "PYTHONUTF8": 1, **(env or {})}
    processes = [product.inject([python(version), SCRIPT], {"RANK": rank, **common}) for rank in range(ranks)]
    product.wait_for_ranks(processes[0], ranks)
    for process in processes:
        process.do("0")
    return processes


def line_of(name):
    """The number of the script's line that ends in `# at NAME`."""
    (number,) = (n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith(f"# at {name}"))
    return number
