"""A capture of each format version, as the release that wrote it left it, opens whole. They are never made again."""

import shutil

import pytest
from harness.product import ROOT, Capture


@pytest.mark.parametrize("without", ["nothing", "*.seg", "*.digest"])
def test_version_1(product, without):
    path = shutil.copytree(ROOT / "tests/captures/version-1", product.new_path("capture"))
    for file in path.rglob(without):
        file.unlink()
    report = Capture(product, path).report()
    assert report["mesh"]["axes"] == {"pp": 2, "dp": 2, "tp": 2}
    assert (report["steps"]["count"], report["steps"]["median_ns"]) == (8, 233_961_041)
    assert [rank["kernels"] for rank in report["ranks"]] == [440] * 8
    assert (report["quality"]["matched_operations"], report["quality"]["lost_records"]) == (1056, 0)
