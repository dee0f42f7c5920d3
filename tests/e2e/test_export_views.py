"""Views, selections, arrows between ranks and the size limit, on simulated jobs."""

import json
import re

import pytest
from harness import perfetto
from harness.fakes import simulate

FORMATS = ["perfetto", "json"]
# Each slice with the name of its rank's section.
SLICES = {
    "perfetto": """create view s as select slice.*, section.name as section, track.name as row from slice
                   join track on track.id = track_id join track section on section.id = track.parent_id""",
    "json": """create view s as select slice.*, process.name as section, thread.name as row from slice
               join thread_track on thread_track.id = track_id join thread using (utid) join process using (upid)""",
}


def query(trace, *statements):
    return perfetto.query(trace, SLICES["json" if trace.suffix == ".json" else "perfetto"], *statements)[1:]


def rank_of(name):
    return int(re.search(r"rank (\d+)", name)[1])


def test_the_pp_view_shows_the_staircase(product):
    trace = simulate(product, pp=4, dp=2, microbatches=6, steps=3).export("perfetto", "--view=pp", "--steps=1")
    (rows,) = query(
        trace,
        """select row, name, ts from s where section = 'Along pp at dp=1' and name like '%ward' order by row, ts""",
    )
    stages = {}
    for row, name, start in rows:
        stages.setdefault(rank_of(row), {})[name] = start
    assert list(stages) == [1, 3, 5, 7]
    orders = ["".join(name[2] + name[0] for name in passes) for passes in stages.values()]
    assert orders[0] == "f0f1f2f3b0f4b1f5b2b3b4b5"
    assert orders[3] == "f0b0f1b1f2b2f3b3f4b4f5b5"
    for microbatch in range(6):
        down = [passes[f"{microbatch} forward"] for passes in stages.values()]
        up = [passes[f"{microbatch} backward"] for passes in reversed(stages.values())]
        assert down + up == sorted(down + up)


@pytest.mark.parametrize(
    "view, order",
    [
        ([], list(range(12))),
        (["--view=pp"], [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]),
        (["--view=dp"], [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]),
        (["--view=tp", "--ranks=dp=1-2"], [2, 3, 4, 5, 8, 9, 10, 11]),
    ],
)
def test_ranks_sort_along_the_view_by_name_and_by_number(product, view, order):
    trace = simulate(product, pp=2, dp=3, tp=2, steps=2).export("json", *view)
    events = json.loads(trace.read_text())["traceEvents"]
    names = [name for _, name in sorted((e["pid"], e["args"]["name"]) for e in events if e["name"] == "process_name")]
    assert names == sorted(names)
    assert [rank_of(name) for name in names if "rank" in name] == order


@pytest.mark.parametrize("form", FORMATS)
def test_arrows_run_from_senders_and_from_the_last_arriver(product, form):
    capture = simulate(product, pp=2, dp=3, steps=3, fault="slow_gpu", fault_rank=1, segments=True)
    arrows, misfits = query(
        capture.export(form, "--steps=1"),
        """select phase.name, source.section, target.section, target.name, source.ts <= target.ts from flow
           cross join s source on source.id = slice_out cross join s target on target.id = slice_in
           cross join slice phase on phase.id = target.parent_id where source.category = 'nccl'""",
        """select phase.name from slice part cross join slice phase on part.parent_id = phase.id
           where part.category = 'phase' group by phase.id having sum(part.dur) != phase.dur""",
    )
    assert misfits == []
    assert {arrow[3:] for arrow in arrows} == {("transfer", 1)}
    pairs = [(phase, rank_of(source), rank_of(target)) for phase, source, target, *_ in arrows]
    for replica in range(3):
        assert sum("forward-recv" in phase and ends == [replica, replica + 3] for phase, *ends in pairs) == 4
    gradients = {(source, target) for phase, source, target in pairs if phase == "grads-all-reduce" and target < 3}
    assert gradients == {(1, 0), (1, 2)}


def test_collectives_state_their_wait_and_bandwidth(product):
    capture = simulate(product, dp=4, steps=3, fault="slow_gpu", fault_rank=2)
    kernels = [kernel for kernel in capture.slices("nccl")[0] if kernel["args"]["label"] == "grads-all-reduce"]
    assert {kernel["args"].get("waited_for") for kernel in kernels} - {None} == {2}
    for kernel in kernels:
        facts = kernel["args"]
        transfer_ns = kernel["dur"] * 1000 - facts["wait_ns"]
        assert facts["algorithm_bandwidth_gb_s"] == pytest.approx(facts["operations"][0]["bytes"] / transfer_ns, 0.01)
        assert facts["bus_bandwidth_gb_s"] == pytest.approx(facts["algorithm_bandwidth_gb_s"] * 2 * 3 / 4)


def test_steps_divide_the_slices_between_them(product):
    capture = simulate(product, pp=2, tp=2, steps=4, segments=True)

    def slices(steps):
        events = json.loads(capture.export("json", "--steps", steps).read_text())["traceEvents"]
        return [(e["pid"], e["ts"], e["name"]) for e in events if e["ph"] == "X" and e["cat"] != "note"]

    some, others = slices("0,2"), slices("1,3")
    assert {name for _, _, name in some if name.startswith("step")} == {"step 0", "step 2"}
    assert sorted(some + others) == sorted(slices("0-3"))


def test_ranks_with_only_a_digest_show_their_phases_and_say_so(product):
    capture = simulate(product, pp=2, dp=2, steps=2, missing_ranks=3)
    notes = product.json("export", capture.path, "-o", "trace")["notes"]
    assert any("ranks 0-2" in note and "fetch --ranks" in note for note in notes)
    categories, shown = query(
        product.folder / "trace", "select distinct category from s", "select name from s where category = 'note'"
    )
    assert {category for (category,) in categories} == {"step", "phase", "nccl", "launch", "note"}
    assert [note for (note,) in shown] == [*notes, "Mesh: pp=2,dp=2,tp=1 (inferred)"]


@pytest.mark.parametrize("form", FORMATS)
def test_a_shrinking_limit_drops_detail_then_steps_then_whole_pipelines(product, form):
    capture = simulate(product, pp=2, dp=4, tp=2, steps=8, warm_up_steps=1, segments=True)
    trace = product.new_path("trace", f".{form}")
    answers = [product.json("export", capture.path, "-o", trace, "--max-size=none")]
    while len(answers[-1]["ranks"]) > 6:
        limit = answers[-1]["bytes"] - 1
        answers.append(product.json("export", capture.path, "-o", trace, f"--max-size={limit}"))
        assert answers[-1]["bytes"] == trace.stat().st_size <= limit
        assert "--ranks or --steps" in answers[-1]["notes"][0]
    omissions = list(dict.fromkeys(tuple(answer["left_out"]) for answer in answers))
    assert omissions == [("launches", "kernels", "steps", "ranks")[:count] for count in range(5)]

    last = answers[-1]
    assert last["steps"] == [1, 2]
    assert {(rank + 8) % 16 for rank in last["ranks"]} == set(last["ranks"])
    sections, count = query(trace, "select distinct section from s where category = 'phase'", "select count(*) from s")
    assert sorted(rank_of(name) for (name,) in sections) == last["ranks"]
    assert count == [(last["slices"],)]
    assert "time" in product.json("export", capture.path, "-o", trace, "--max-size=6K")["left_out"]


def test_only_a_stated_size_lifts_the_limit_on_ranks(product):
    capture = simulate(product, pp=2, dp=520, steps=2, microbatches=2, layers=1, kernels_per_layer=4)
    answer = product.json("export", capture.path, "-o", "trace")
    assert (answer["left_out"], answer["ranks"]) == (["ranks"], [*range(512), *range(520, 1032)])
    assert "1024 ranks" in answer["notes"][0]
    assert len(product.json("export", capture.path, "-o", "trace", "--max-size=1G")["ranks"]) == 1040


def test_a_long_warm_up_is_pointed_out(product):
    capture = simulate(product, dp=2, steps=5, warm_up_steps=1)
    notes = product.json("export", capture.path, "-o", "trace", "--steps=0-1")["notes"]
    assert any(note.endswith("add --steps 1") for note in notes)
    assert not any("Warm-up" in note for note in product.json("export", capture.path, "-o", "t", "--steps=1")["notes"])


def test_ranks_written_side_by_side_give_the_same_trace(product):
    capture = simulate(product, pp=2, dp=3, steps=3, ranges=True, segments=True)
    slices = "select section, category, name, ts, dur, depth from s order by 1, 2, 3, 4, 5, 6"
    arrows = """select source.section, source.ts, target.section, target.ts from flow
        cross join s source on source.id = slice_out cross join s target on target.id = slice_in order by 1, 2, 3, 4"""
    one, several = (
        query(capture.export("perfetto", "--view=pp", *flags), slices, arrows) for flags in ([], ["--max-size=none"])
    )
    assert all(one) and several == one
