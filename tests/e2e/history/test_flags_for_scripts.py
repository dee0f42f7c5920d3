"""--check, --fail-above, --csv, and the choice of steps, ranks and views, on simulated jobs."""

import csv
import json
import re

from harness.fakes import record, simulate, start_job
from harness.processes import wait_until


def test_check_and_fail_above_pass_fail_or_say_that_they_cannot_tell(product):
    healthy, slow = (simulate(product, dp=4, fault=fault, fault_size=1).path for fault in ("none", "slow_gpu"))
    no_steps = record(product, "comm 1 0 2", "nccl 1 5 AllReduce:4096", env={"RANK": 0, "WORLD_SIZE": 2}).path
    expected = {
        ("report", healthy, "--check"): 0,
        ("report", slow): 0,
        ("report", slow, "--check", "--json"): 3,
        ("report", no_steps, "--check"): 1,
        ("diff", healthy, slow): 0,
        ("diff", healthy, slow, "--fail-above=3%"): 3,
        ("diff", healthy, slow, "--fail-above=300%"): 0,
        ("diff", slow, healthy, "--fail-above=3%"): 0,
        ("diff", healthy, healthy, "--fail-above=0%"): 0,
        ("diff", healthy, no_steps, "--fail-above=3%"): 1,
        ("diff", healthy, slow, "--fail-above=3"): 2,
        ("diff", healthy, slow, "--fail-above=nan%"): 2,
    }
    assert {command: product.cli(*command).exit_code for command in expected} == expected


def test_hang_check_passes_a_job_that_finished_and_not_one_with_nothing_to_judge_by(product):
    product.daemon()
    (process,) = start_job(product)
    unknown = product.cli("hang", "--check")
    assert unknown.exit_code == 1 and "inconclusive" in unknown.stderr
    process.do("comm 1 0 1; nccl 1 5 AllReduce:4096")
    process.succeed()
    wait_until(lambda: product.cli("hang", "--check").exit_code == 0, "the job's end")


def test_report_counts_only_the_chosen_steps(product):
    capture = simulate(product, dp=4, steps=12, fault="slow_gpu", fault_size=1, fault_first_step=6)
    early, late = capture.report("--steps=1-4"), capture.report("--steps=7-10")
    assert (early["findings"], late["findings"][0]["kind"]) == ([], "slow_gpu")
    chosen = {number: step["duration_ns"] for number, step in enumerate(late["steps"]["list"]) if step["chosen"]}
    assert list(chosen) == [7, 8, 9, 10]
    assert abs(late["steps"]["mean_ns"] - sum(chosen.values()) / 4) <= 1
    text = product.cli("report", capture.path, "--steps=7-10", "--full").succeed().stdout
    assert "(4 steps of 7-10," in text and "only step 7-10 counted" in text and "interlude" not in text
    beyond = product.cli("report", capture.path, "--steps=50")
    assert beyond.exit_code == 1 and "there is no step 50" in beyond.stderr


def test_csv_is_read_back_and_holds_no_formula(product):
    capture = simulate(product, dp=2)
    texts = ["=1+1", " +x", "-x", "@x", "＝x", 'a,"b";c', "", "a\nb"]
    columns = ", ".join(f"'{text}' AS c{place}" for place, text in enumerate(texts))
    query = f'SELECT rank, -1.5 AS "=head", NULL AS nothing, {columns} FROM ranks ORDER BY 1'
    head, *rows = csv.reader(
        product.cli("sql", capture.path, query, "--csv", "--ranks=all").succeed().stdout.splitlines()
    )
    assert head[:4] == ["rank", "'=head", "nothing", "c0"]
    cells = ["-1.5", "", "'=1+1", "' +x", "'-x", "'@x", "'＝x", 'a,"b";c', "", r"a\x0ab"]
    assert rows == [["0", *cells], ["1", *cells]]
    assert product.cli("sql", capture.path, query, "--csv", "--json").exit_code == 2


def test_the_ep_and_cp_views_group_the_ranks_that_talk_along_them(product):
    def groups(capture, view, *flags):
        events = json.loads(capture.export("json", f"--view={view}", "--ranks=all", *flags).read_text())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        found = {}
        for event in events:
            if event["name"] == "thread_name" and names[event["pid"]].startswith(f"Along {view}"):
                found.setdefault(event["pid"], set()).update(map(int, re.findall(r"rank (\d+)", event["args"]["name"])))
        return sorted(sorted(ranks) for ranks in found.values())

    assert groups(simulate(product, dp=4, tp=2, ep=2, steps=3), "ep") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert groups(simulate(product, dp=2, cp=2, steps=3), "cp", "--mesh=dp=2,cp=2") == [[0, 1], [2, 3]]
