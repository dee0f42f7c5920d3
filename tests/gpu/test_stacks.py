"""In real PyTorch jobs, a finding and a hang name the line that is at fault."""

from harness.gpu import TimedJob

CULPRIT = 2


def first_finding(capture):
    finding = capture.report()["findings"][0]
    print(f"\n{finding['summary']}")
    assert (finding["kind"], finding["ranks"]) == ("slow_host", [CULPRIT])
    return finding


def functions(stack):
    return [frame["function"] for frame in stack]


def test_a_slow_loader_pauses_garbage_collection_and_a_hung_loader(product):
    product.daemon()
    job = TimedJob(product, "job", "transformer.py", {"dp": 4, "data_parallel": "ddp", "workers": 1})
    step_s = sorted(job.run(12))[5]
    assert [finding["cause"] for finding in job.record(30)[1].report()["findings"] if finding["ranks"]] == []

    assert first_finding(job.record(40, {CULPRIT: {"loader_s": 1.3 * step_s}})[1])["cause"] == "data_loading"
    pauses = {"pause_s": max(1.5 * step_s, 0.1), "pause_before": list(range(4, 40, 5))}
    finding = first_finding(job.record(40, {CULPRIT: pauses})[1])
    assert finding["cause"] is None and finding["stack"][0]["file"].endswith("commands.py")
    capture = job.record(40, {CULPRIT: {**pauses, "collect": True}})[1]
    assert first_finding(capture)["cause"] == "garbage_collection"

    job.begin(6, {CULPRIT: {"loader_s": 4}})
    (hang,) = job.processes[0].wait_for(lambda: product.json("hang")["findings"], "a finding")
    (root,) = hang["roots"]
    assert root["rank"] == CULPRIT and any("DataLoaderIter" in name for name in functions(root["stack"]))
    (worker,) = (thread for thread in root["threads"] if thread["role"] == "child_python")
    assert functions(worker["stack"])[0].endswith("__getitem__")
    assert "a worker of rank 2's data loader" in product.cli("hang", "-o", product.new_path("hang")).stdout
    job.times_s()
    job.finish()
