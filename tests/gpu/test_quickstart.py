from harness.product import BUILD, ROOT, Capture, assert_complete


def test_quickstart_records_the_example(product):
    capture = Capture(product, product.new_path("capture"))
    installed = BUILD / "share/ndtrace/quickstart.sh"
    script = installed if installed.exists() else ROOT / "deploy/quickstart.sh"
    process = product.spawn([script, capture.path], {"NDTRACE_BUILD": BUILD}).succeed()
    assert "Where the mean step" in process.stdout
    report = capture.report()
    assert_complete(report, ranks=8)
    assert report["mesh"]["axes"] == {"pp": 2, "dp": 2, "tp": 2}
    assert (report["steps"]["count"], report["steps"]["microbatches"]) == (8, 4)
