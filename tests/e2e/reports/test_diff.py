from harness.fakes import record, simulate


def test_diff_puts_the_largest_change_first(product):
    before, after = (simulate(product, dp=4, fault=fault, fault_size=1).path for fault in ("none", "slow_gpu"))
    diff = product.json("diff", before, after)
    assert diff["step"]["after_ns"] > 1.5 * diff["step"]["before_ns"]
    assert "wait" in diff["costs"][0]["name"]
    for key in ("costs", "phases", "kernels"):
        changes = [abs(change["after_ns"] - change["before_ns"]) for change in diff[key]]
        assert changes[0] == max(changes) > 0
    assert product.cli("diff", before, after).succeed().stdout.startswith(diff["summary"][:40])


def test_a_changed_setting_is_shown_as_text(product):
    before, after = (record(product, "eager 5", env={"NCCL_ALGO": value}).path for value in (None, "Tree\x1b[2J"))
    (setting,) = product.json("diff", before, after)["settings"]
    assert (setting["name"], setting["before"], setting["after"][:4]) == ("NCCL_ALGO", "", "Tree")
    text = product.cli("diff", before, after).succeed().stdout
    assert "NCCL_ALGO" in text and "\x1b" not in text


def test_a_folder_without_a_capture_is_named(product, tmp_path):
    (tmp_path / "empty").mkdir()
    failed = product.cli("diff", simulate(product, dp=2).path, tmp_path / "empty")
    assert failed.exit_code == 1
    assert "empty holds no capture" in failed.stderr
