import os
import re
import shutil
from pathlib import Path

import pytest
from harness.cluster import Cluster
from harness.product import Product


@pytest.fixture
def product(request, tmp_path):
    """A private ndtrace. Captures and logs are kept under $NDTRACE_TEST_OUTPUT if that is set."""
    folder = tmp_path
    if output := os.environ.get("NDTRACE_TEST_OUTPUT"):
        folder = Path(output).resolve() / re.sub(r"\W+", "_", request.node.name).strip("_")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    product = Product(folder)
    yield product
    product.close()


@pytest.fixture
def cluster(product):
    cluster = Cluster(product)
    yield cluster
    cluster.close()


def pytest_runtest_setup(item):
    if os.environ.get("NDTRACE_SANITIZER") and item.get_closest_marker("plain_build"):
        pytest.skip("needs a build without a sanitizer")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Adds to a failure what its processes printed, but for the JSON of commands that succeeded."""
    report = (yield).get_result()
    product = getattr(item, "funcargs", {}).get("product")
    if report.failed and product:
        shown = [p for p in product.processes if p.exit_code != 0 or "--json" not in p.command]
        text = "\n\n".join(process.describe() for process in shown)
        report.sections.append(("processes", text.encode(errors="backslashreplace").decode()))
