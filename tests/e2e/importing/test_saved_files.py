"""Traces as people save and pass them on: merged, unnamed, in cycles, in archives, and given straight to a command."""

import json
import tarfile
import zipfile

import pytest
from harness.traces import STEPS, kineto


def save(folder, traces):
    for name, trace in traces.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(trace if isinstance(trace, str) else json.dumps(trace))
    return folder


@pytest.fixture
def traces(tmp_path):
    return save(tmp_path / "traces", {f"{rank}.json": kineto(rank) for rank in range(2)})


def essentials(report):
    ranks = [(rank["rank"], rank["kernels"], rank["compute_ns"]) for rank in report["ranks"]]
    return report["mesh"]["axes"], report["steps"]["count"], ranks


def expected(steps=STEPS):
    return {"pp": 1, "dp": 2, "tp": 1}, steps, [(rank, 4 * steps, steps * 320_125) for rank in range(2)]


def pack(folder, path):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in folder.rglob("*"):
                archive.write(file, "été" / file.relative_to(folder))
    else:
        with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
            archive.add(folder, "été")
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"])
def test_archives_of_traces_and_of_captures(product, traces, tmp_path, name):
    assert essentials(product.json("report", pack(traces, tmp_path / name))) == expected()
    product.json("import", tmp_path / name, "-o", tmp_path / "capture")
    assert essentials(product.json("report", pack(tmp_path / "capture", tmp_path / f"c{name}"))) == expected()


def test_commands_take_traces_and_leave_nothing_behind(product, traces, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {"TMPDIR": scratch}
    assert essentials(product.json("report", traces, env=env)) == expected()
    product.json("diff", traces, traces, env=env)
    product.cli("export", traces, "-o", tmp_path / "out.json", "--format", "json", env=env).succeed()
    assert "gemm_grad" in (tmp_path / "out.json").read_text()
    assert str(8 * STEPS) in product.cli("sql", traces, "SELECT count(*) FROM kernels", env=env).succeed().stdout
    assert not list(scratch.iterdir()) and len(list(traces.iterdir())) == 2


def test_no_entry_of_an_archive_leaves_the_scratch_folder(product, traces, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
        archive.add(traces / "0.json", "link/0.json")
        archive.add(traces / "1.json", "../" * 20 + f"{outside}/1.json")
    assert essentials(product.json("report", tmp_path / "a.tar")) == expected()
    assert not list(outside.iterdir())


def test_an_archive_that_is_too_large_or_cut_off_is_refused(product, traces, tmp_path):
    entry = tarfile.TarInfo("huge.json")
    entry.size = 17 << 30
    (tmp_path / "huge.tar").write_bytes(entry.tobuf() + bytes(4096))
    whole = pack(traces, tmp_path / "cut.tar.gz").read_bytes()
    (tmp_path / "cut.tar.gz").write_bytes(whole[: len(whole) // 2])
    for name, message in [("huge.tar", "16 GiB"), ("cut.tar.gz", "cut off")]:
        process = product.cli("report", tmp_path / name)
        assert process.exit_code == 1 and name in process.stderr and message in process.stderr


def test_ranks_merged_into_one_file(product, tmp_path):
    merged = kineto(0)
    merged["traceEvents"] = [{**event, "pid": 7 + rank} for rank in (1, 0) for event in kineto(rank)["traceEvents"]]
    process = product.cli("report", save(tmp_path / "unnamed", {"all.json": merged}))
    assert process.exit_code == 1 and "process_name" in process.stderr
    merged["traceEvents"] += [
        {"ph": "M", "name": "process_name", "pid": 7 + rank, "args": {"name": f"rank {rank}: python"}}
        for rank in (0, 1)
    ]
    assert essentials(product.json("report", save(tmp_path / "named", {"all.json": merged}))) == expected()


def test_ranks_that_nothing_states_are_called_a_guess(product, tmp_path):
    files = {f"{host}_7.1700000000.pt.trace.json": kineto(0)["traceEvents"] for host in ("node10", "node9")}
    summary = product.json("import", save(tmp_path / "traces", files), "-o", tmp_path / "capture")
    assert [rank["host"] for rank in summary["ranks"]] == ["node9", "node10"]
    assert any("guess" in note for note in summary["notes"])


def test_the_time_between_profiler_cycles_is_left_out(product, traces):
    later = {"baseTimeNanoseconds": 1_700_000_005_000_000_000}
    report = product.json("report", save(traces, {f"later/{rank}.json": kineto(rank) | later for rank in range(2)}))
    assert essentials(report) == expected(2 * STEPS)
    assert report["steps"]["p99_ns"] < 2_000_000


@pytest.mark.parametrize("name", ['say "hi"', 'a", "b', "C:\\data", 'f["x"]'])
def test_names_that_kineto_does_not_escape(product, traces, name):
    text = json.dumps(kineto(1)).replace('"adam"', f'"{name}"')
    report = product.json("report", save(traces, {"1.json": text}))
    assert essentials(report) == expected()
    assert name in [kernel["name"] for kernel in report["ranks"][1]["top_kernels"]]


@pytest.mark.parametrize(
    "name, content, tool",
    [
        ("1_results.json", '{"rocprofiler-sdk-tool": [{"metadata": {}}]}', "rocprofv3"),
        ("1_kernel_trace.csv", '"Kind","Agent_Id","Queue_Id"\n', "rocprofv3"),
        ("host.json", '{"schema": "1.1.1-chakra.0.0.4", "nodes": []}', "Chakra"),
        ("job.0.et", "\x07\x0a\x050.0.4", "Chakra"),
    ],
)
def test_a_known_format_that_is_not_read_is_named(product, tmp_path, name, content, tool):
    folder = save(tmp_path / "files", {name: content})
    for given in (folder, folder / name):
        process = product.cli("report", given)
        assert process.exit_code == 1 and tool in process.stderr
