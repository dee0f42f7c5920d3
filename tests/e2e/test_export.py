"""Exports, as Perfetto's own trace processor reads them."""

import pytest
from harness import perfetto
from harness.fakes import record, start_job

FORMATS = ["perfetto", "json"]


def record_two_ranks(product):
    """The communicator's ranks are the reverse of the global ones."""
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2)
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
