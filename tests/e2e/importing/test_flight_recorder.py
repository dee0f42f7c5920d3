"""`hang` on dumps of PyTorch's Flight Recorder.

Those in tests/captures/flight-recorder are real: tests/gpu/jobs/hang_and_dump.py wrote them, with PyTorch 2.13 and
Gloo. NCCL's are made up here, with the fields that FlightRecorder.hpp gives them.
"""

import json
import os
import pickle
import random

import pytest
from harness.product import ROOT

REAL = ROOT / "tests/captures/flight-recorder"


class Dumps:
    """A job of pairs and of the default group, whose first step has ended on all ranks."""

    def __init__(self, size=4):
        self.size = size
        self.entries = [[] for _ in range(size)]
        for rank in range(size):
            self.call(rank, "pair", state="completed")
            self.call(rank, "world", state="completed")

    def group(self, rank, which):
        if which == "world":
            return "0", "default_pg", list(range(self.size))
        return str(1 + rank // 2), "undefined", [rank & ~1, rank | 1]

    def call(self, rank, which, name="all_reduce", elements=1024, state="scheduled"):
        group, description, _ = self.group(rank, which)
        earlier = [entry for entry in self.entries[rank] if entry["process_group"][0] == group]
        is_p2p = name.startswith(("send", "recv"))
        count = sum(entry["is_p2p"] for entry in earlier)
        entry = dict(record_id=len(self.entries[rank]), process_group=(group, description), is_p2p=is_p2p, state=state)
        entry.update(collective_seq_id=len(earlier) - count + (not is_p2p), p2p_seq_id=count + is_p2p)
        entry.update(profiling_name=f"nccl:{name}", time_created_ns=1_700_000_000_000_000_000, duration_ms=0.5)
        entry.update(
            input_sizes=[[elements]], input_dtypes=["Float"], output_sizes=[[elements]], output_dtypes=["Float"]
        )
        entry["frames"] = [{"name": f"call_{which}", "filename": "train.py", "line": 7}]
        self.entries[rank].append({**entry, "retired": state == "completed", "time_discovered_started_ns": None})

    def step(self, ranks):
        """The pairs' all-reduce ends where both have called it."""
        for rank in ranks:
            self.call(rank, "pair", state="completed" if rank ^ 1 in ranks else "scheduled")
            self.call(rank, "world")

    def dump(self, rank):
        groups = (self.group(rank, which) for which in ("world", "pair"))
        config = {name: {"name": name, "desc": description, "ranks": str(ranks)} for name, description, ranks in groups}
        return {"version": "2.4", "pg_config": config, "entries": self.entries[rank]}

    def save(self, folder, without=(), name="nccl_trace_rank_{}".format, encode=lambda dump: pickle.dumps(dump, 2)):
        folder.mkdir()
        for rank in set(range(self.size)) - set(without):
            (folder / name(rank)).write_bytes(encode(self.dump(rank)))
        return folder


def causes(answer):
    return sorted((finding["cause"], finding["ranks"]) for finding in answer["findings"])


@pytest.mark.parametrize(
    "job, cause",
    [
        ("gloo-never-enters", "never_entered"),
        ("gloo-mismatch", "other_operation"),
        ("gloo-mismatch-json", "other_operation"),
    ],
)
def test_real_dumps_give_the_culprit(product, job, cause):
    summary = product.json("import", REAL / job, "-o", product.new_path("capture"))
    answer = product.json("hang", summary["capture"])
    assert (answer["state"], causes(answer), answer["victims"]) == ("hung", [(cause, [3])], [0, 1, 2])
    assert answer["quiet_ns"] is None
    assert ("hang_and_dump.py" in product.cli("hang", REAL / job).succeed().stdout) == (not job.endswith("json"))


@pytest.mark.parametrize(
    "encode",
    [
        lambda dump: pickle.dumps(dump, 2),
        lambda dump: pickle.dumps(dump, 5),
        lambda dump: json.dumps(dump, sort_keys=True).encode(),
        lambda dump: json.dumps(dump, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_a_rank_that_never_enters(product, tmp_path, encode):
    dumps = Dumps()
    dumps.step([0, 1, 2])
    answer = product.json("hang", dumps.save(tmp_path / "dumps", name="job7-{}.bin".format, encode=encode))
    assert (causes(answer), answer["victims"]) == ([("never_entered", [3])], [0, 1, 2])


@pytest.mark.parametrize("odd, cause", [({"name": "broadcast"}, "other_operation"), ({"elements": 8}, "other_size")])
def test_a_mismatched_collective(product, tmp_path, odd, cause):
    dumps = Dumps()
    for rank in range(4):
        dumps.call(rank, "world", **(odd if rank == 1 else {}))
    answer = product.json("hang", dumps.save(tmp_path / "dumps"))
    assert (causes(answer), answer["victims"]) == ([(cause, [1])], [0, 2, 3])


def test_a_dead_rank_is_the_one_without_a_dump(product, tmp_path):
    dumps = Dumps()
    dumps.step([0, 1, 2])
    answer = product.json("hang", dumps.save(tmp_path / "one", without=[3]))
    assert (causes(answer), answer["quality"]["missing_ranks"]) == ([("dead", [3])], [3])
    (finding,) = product.json("hang", dumps.save(tmp_path / "two", without=[0, 3]))["findings"]
    assert (finding["ranks"], finding["candidates"]) == ([], [0, 3])


def test_a_receive_waits_for_its_sender(product, tmp_path):
    dumps = Dumps()
    dumps.call(3, "pair", "recv 1<-0")
    for rank in (0, 1):
        dumps.call(rank, "world")
    answer = product.json("hang", dumps.save(tmp_path / "dumps"))
    assert (causes(answer), answer["victims"]) == ([("never_entered", [2])], [0, 1, 3])


def test_no_rank_is_blamed_where_all_entered_or_none_waits(product, tmp_path):
    dumps = Dumps()
    assert product.json("hang", dumps.save(tmp_path / "idle"))["state"] == "inconclusive"
    dumps.step(range(4))
    assert causes(product.json("hang", dumps.save(tmp_path / "entered"))) == [("none_finished", [])]


@pytest.mark.parametrize("seed", range(12))
def test_every_culprit_with_a_dump_is_named_and_no_victim(product, tmp_path, seed):
    chance = random.Random(seed)
    dumps = Dumps(2 * chance.randint(3, 8))
    culprits = chance.sample(range(dumps.size), chance.randint(1, 2))
    missing = chance.sample(range(dumps.size), chance.choice([0, 0, 2]))
    dumps.step([rank for rank in range(dumps.size) if rank not in culprits])
    answer = product.json("hang", dumps.save(tmp_path / "dumps", without=missing))
    assert answer["state"] == "hung"
    assert sorted(rank for _, ranks in causes(answer) for rank in ranks) == sorted(set(culprits) - set(missing))


def test_names_without_ranks_lead_to_the_culprits_file(product, tmp_path):
    dumps = Dumps()
    dumps.step([0, 1, 3])
    answer = product.json("hang", dumps.save(tmp_path / "dumps", name=lambda rank: "dcba"[rank] + ".pkl"))
    (finding,) = answer["findings"]
    assert "b.pkl" in finding["summary"]
    assert any("arbitrary" in warning for warning in answer["quality"]["warnings"])


def test_nothing_in_a_pickle_is_run(product, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = Dumps().save(tmp_path / "dumps", encode=lambda dump: pickle.dumps({**dump, "more": MakesFolder()}, 2))
    process = product.cli("hang", folder)
    assert process.exit_code == 1 and "plain data" in process.stderr
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["gloo-mismatch/trace_3", "gloo-mismatch-json/trace_3.json"])
def test_a_dump_that_is_cut_off_is_refused(product, tmp_path, name):
    whole = (REAL / name).read_bytes()
    for size in random.Random(1).sample(range(len(whole)), 12):
        (tmp_path / "trace_3").write_bytes(whole[:size])
        process = product.cli("hang", tmp_path / "trace_3")
        assert process.exit_code == 1 and "trace_3 is " in process.stderr


def test_report_on_dumps_points_to_hang(product):
    process = product.cli("report", REAL / "gloo-mismatch")
    assert process.exit_code == 1 and "hang" in process.stderr
