"""Exports, as Perfetto's own trace processor reads them."""

import json
import os
import random

import pytest
from harness import perfetto
from harness.fakes import record, start_job
from harness.product import CLI, Capture

FORMATS = ["perfetto", "json"]
ARGUMENTS = {"perfetto": "debug", "json": "args"}


def record_two_ranks(product):
    """The communicator's ranks are the reverse of the global ones."""
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2, "--level", "full")
    for rank, process in enumerate(job):
        transfer = f"{['Send', 'Recv'][rank]}:{256}:{rank}"
        process.do(f"comm 171 {1 - rank} 2", "eager 3; copy 2; memset 1", "kernel _ZN2ns4gemmIfEEvPT_ 1500 7")
        process.do("nccl 171 200 AllReduce:1024", f"nccl 171 100 {transfer}")
    return product.stop()


@pytest.mark.parametrize("form", FORMATS)
def test_slices_and_arrows_arrive_whole(product, form):
    counts, gemms, arrows = perfetto.query(
        record_two_ranks(product).export(form),
        "select category, count(*) from slice where category in ('kernel', 'nccl', 'copy', 'memset') group by 1",
        "select dur from slice where category = 'kernel' and name like '%ns::gemm<float>%'",
        """select work.category, count(*) from flow
           join slice launch on launch.id = slice_out join slice work on work.id = slice_in
           where launch.category = 'launch' and launch.ts <= work.ts group by 1""",
    )
    assert dict(counts) == dict(arrows) == {"kernel": 8, "nccl": 4, "copy": 4, "memset": 2}
    assert [duration for (duration,) in gemms] == pytest.approx([1_500_000] * 2, rel=0.001)


def test_nccl_slices_name_their_operation(product):
    columns = ", ".join(f"extract_arg(arg_set_id, 'debug.{key}')" for key in "function bytes peer communicator".split())
    trace = record_two_ranks(product).export("perfetto")
    (rows,) = perfetto.query(trace, f"select {columns} from slice where category = 'nccl' order by 1")
    assert [row[:3] for row in rows] == [*[("AllReduce", 4096, None)] * 2, ("Recv", 1024, 0), ("Send", 1024, 1)]
    assert {int(row[3], 16) for row in rows} == {171}


@pytest.mark.parametrize("form", FORMATS)
def test_odd_names_stay_text(product, form):
    names = [b'quote"back\\slash', b"escape\x1b[2J\nline", b"broken\xff\xfeutf8", b"long" * 10_000]
    capture = record(product, *(f"kernel 0x{name.hex()} 10 7" for name in names))
    (rows,) = perfetto.query(capture.export(form), "select name from slice where category = 'kernel' order by ts")
    assert [name[:4] for (name,) in rows] == ["quot", "esca", "brok", "long"]
    assert rows[0] == (names[0].decode(),)
    assert "\x1b" not in product.cli("report", capture.path).succeed().stdout


def test_graphs_api_calls_ranges_and_unfinished_kernels(product):
    script = ["push outer; push inner; graph 3 2; pop; eager 1; pop", "kernel stuck -1 7"]
    capture = record(product, *script, flags=["--level", "full"])
    for form in FORMATS:
        launches, api_calls, ranges, stuck = perfetto.query(
            capture.export(form),
            """select name, count(*), count(slice_in) from slice left join flow on slice_out = slice.id
               where category = 'launch' group by 1 order by 1""",
            "select count(*) from slice where category = 'api'",
            "select category, name, depth from slice where category like '%range' order by 1, 3",
            f"select name, dur from slice where extract_arg(arg_set_id, '{ARGUMENTS[form]}.unfinished')",
        )
        assert launches == [("graph launch", 2, 2), ("launch", 2, 2)]
        assert api_calls[0][0] >= 4
        assert ranges == [(kind, *level) for kind in ("host_range", "range") for level in (("outer", 0), ("inner", 1))]
        assert stuck == [("unfinished: stuck", 0)]


def random_intervals(generator, count):
    """In nanoseconds: crowded, with equal, touching, nested and empty ones, and a pile deeper than Perfetto nests."""
    edges = [generator.randrange(10**6, 10**9) for _ in range(count // 2)]
    edges.sort()
    intervals = []
    for _ in range(count):
        first = generator.randrange(len(edges))
        last = min(first + generator.choice([0, 1, 1, 1, 2, 5, 40]), len(edges) - 1)
        intervals.append((edges[first], edges[last] - edges[first]))
    return intervals + [(2 * 10**9 + depth, 1000 - 2 * depth) for depth in range(300)]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("seed", [1, 2])
def test_overlapping_slices_keep_their_times_to_the_nanosecond(product, form, seed):
    generator = random.Random(seed)
    expected, events = {}, []
    for category, ours in (("kernel", "kernel"), ("user_annotation", "host_range")):
        for number, (start, duration) in enumerate(random_intervals(generator, 600)):
            name = f"{ours}{number}"
            expected[name] = (start, duration)
            place = {"pid": 0, "tid": 7, "args": {"device": 0, "stream": 7, "correlation": number + 1}}
            events.append({"ph": "X", "cat": category, "name": name, "ts": start / 1e3, "dur": duration / 1e3, **place})
    source, capture = product.new_path("kineto", ".json"), Capture(product, product.new_path("capture"))
    source.write_text(json.dumps({"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": events}))
    product.cli("import", source, "-o", capture.path).succeed()

    (rows,) = perfetto.query(
        capture.export(form), "select name, ts, dur from slice where category in ('kernel', 'host_range')"
    )
    shift = min(start for start, _ in expected.values()) - min(start for _, start, _ in rows)
    assert sorted((name, start + shift, duration) for name, start, duration in rows) == sorted(
        (name, *times) for name, times in expected.items()
    )


def test_the_format_follows_the_extension(product):
    capture = record(product, "eager 3")
    for name, flags, form in [
        ("a.JSON", [], "json"),
        ("b", [], "perfetto"),
        ("c.json", ["--format=perfetto"], "perfetto"),
    ]:
        answer = product.json("export", capture.path, "-o", name, *flags)
        content = (product.folder / name).read_bytes()
        assert (answer["format"], answer["bytes"], answer["left_out"]) == (form, len(content), [])
        assert content.startswith(b"{") == (form == "json")


def test_a_failure_leaves_everything_as_it_was(product):
    capture = record(product, "repeat 2 eager 200")
    folder = product.new_path("out")
    folder.mkdir()
    old, pipe = folder / "old.json", folder / "pipe"
    old.write_text("precious")
    os.mkfifo(pipe)
    own_file = next(path for path in capture.path.rglob("*") if path.is_file())
    own_bytes = own_file.read_bytes()
    for flags, exit_code, words in [
        (["-o", old, "--max-size", "10"], 1, "raise --max-size"),
        (["-o", old, "--steps", "4000"], 1, "step"),
        (["-o", old, "--ranks", "5"], 1, "5"),
        (["-o", old, "--ranks", "sideways"], 1, "sideways"),
        (["-o", old, "--steps", "3-1"], 2, "3-1"),
        (["-o", old, "--view", "up"], 2, "pp, dp, cp, tp or ep"),
        (["-o", old, "--format", "xml"], 2, "perfetto"),
        *((["-o", old, "--max-size", size], 2, "500M") for size in ("0", "big", "nan", "1e30", "M")),
        (["-o", folder], 1, "not a regular file"),
        (["-o", pipe], 1, "not a regular file"),
        (["-o", folder / "no/such.json"], 1, "No such file"),
        (["-o", own_file], 1, "belongs to the capture"),
    ]:
        process = product.cli("export", capture.path, *flags)
        assert process.exit_code == exit_code and words in process.stderr, process.describe()
    process = product.spawn(["prlimit", "--fsize=4096", CLI, "export", capture.path, "-o", old])
    process.wait()
    assert process.exit_code == 1 and "File too large" in process.stderr, process.describe()
    assert (sorted(folder.iterdir()), old.read_text(), own_file.read_bytes()) == ([old, pipe], "precious", own_bytes)

    old.chmod(0o600)
    (folder / "link.json").symlink_to(old)
    product.cli("export", capture.path, "-o", folder / "link.json").succeed()
    assert json.loads(old.read_text())["traceEvents"] and old.stat().st_mode & 0o777 == 0o600
