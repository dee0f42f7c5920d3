"""The quickstart on a machine without a GPU; tests/gpu has the other half."""

import shutil

import pytest
from harness.product import BUILD, ROOT, Capture, assert_complete


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine may have a GPU")
def test_quickstart_reports_on_the_kept_capture(product):
    output = product.spawn([ROOT / "deploy/quickstart.sh"], {"NDTRACE_BUILD": BUILD}).succeed().stdout
    assert "no GPU" in output and "No rank holds the others up" in output
    assert "adam_update" in (product.folder / "ndtrace-report.html").read_text()
    assert_complete(Capture(product, ROOT / "deploy/example/capture").report(), ranks=8)
